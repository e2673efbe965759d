from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.layers.lstm import LSTM
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.cases.rows import FEW_WIDTHS, MANY_ROWS, MATRIX_SIDES
from refnet.testing.conventions import TAILS
from refnet.testing.sizes import Size, Sizes, SizeSpec
from refnet.testing.spec import Benchmark, Docs, Example, Spec, UnsupportedNode


def examples(rows: int, cols: int) -> Iterator[Example]:
    sizes = {"input_size": 5, "hidden_size": 3}
    yield Example("from zero", [(rows, 1, 5)], sizes)
    yield Example("from a state", [(2, min(rows, 4), 5), (2, 3), (2, 3)], sizes)


def measure(case: CaseInputs) -> Sizes:
    batch, steps, _ = case.inputs[0].shape
    return {"batch": batch, "steps": steps, **case.options}


def work(sizes: Sizes) -> float:
    """A step takes a hundred small operations, whatever its size."""
    batch, steps, features, hidden = sizes.values()
    step = 3000 + batch * (8 * hidden + features) + hidden * hidden
    return steps * step + 4 * hidden * (features + hidden)


SIZES = SizeSpec(
    {
        "batch": Size(1025),
        "steps": Size(129),
        "input_size": Size(4097),
        "hidden_size": Size(257, is_width=True),
    },
    measure,
    work,
    max_work=600_000,
    implied_rules=CaseRequest.sizes_in_options,
)


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    def case(kind: str, sizes: Sizes, scale: float = 1) -> CaseInputs:
        batch, steps, features, hidden = sizes.values()
        request.check_fits(kind, batch, steps, max(features, 4 * hidden))
        rng = request.rng(kind, batch, steps, hidden)
        x, (h, c) = rng.normal(size=(batch, steps, features)), rng.normal(size=(2, batch, hidden))
        options = {"input_size": features, "hidden_size": hidden}
        return CaseInputs(kind, hidden, (scale * x, np.tanh(h), c), options)

    def near(batch: int, steps: int, hidden: int) -> Sizes:
        return request.fit(batch=batch, steps=steps, input_size=hidden % 7 + 1, hidden_size=hidden)

    for hidden, steps in zip(MATRIX_SIDES, [1, 33, 2, 3, 4, 5, 2, 2], strict=True):
        yield case("random", near(3, steps, hidden))
    for hidden in FEW_WIDTHS[:2]:
        yield case("tails", near(2, 3, hidden), scale=10)
        yield case("overflow", near(2, 3, hidden), scale=200)
        yield case("strided", near(2, 3, hidden))
        # With its gates open, a cell gains or loses 1 at each step, and remembers the first step.
        growing = case("growing", near(2, 120 if hidden < 8 else 50, hidden))
        candidate = np.resize([8.0, -8.0], growing.width)
        open_gates = np.concatenate(
            [np.abs(candidate), np.abs(candidate), candidate, 0 * candidate]
        )
        yield growing._replace(params={"bias_ih": open_gates})
        x, h, c = (large := case("growing", near(2, 2, hidden))).inputs
        yield large._replace(inputs=(x, h, 1000 * c))
    many = near(MANY_ROWS, 1, 1)
    if many["batch"] > 2**16 and work(many) < 2 * SIZES.max_work:
        yield case("many-rows", many)
    for sizes in request.sweep():
        yield case("sizes", sizes)


def in_torch(torch: Any, layer: LSTM, params: dict[str, Any], x: Any, *state: Any) -> Any:
    hidden_size = params["weight_hh"].shape[1]
    module = torch.nn.LSTM(x.shape[-1], hidden_size, batch_first=True, device="meta")
    weights = {f"{name}_l0": param for name, param in params.items()}
    stacked = tuple(part[None] for part in state) or None  # PyTorch's states have an axis of layers
    y, (h, c) = torch.func.functional_call(module, weights, (x, stacked), strict=True)
    return y, h[0], c[0]


def from_onnx(
    device: str,
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    *peepholes: Any,
    hidden_size: int,
    layout: int = 0,
    direction: bytes = b"forward",
) -> Any:
    if peepholes or direction != b"forward":
        raise UnsupportedNode("peepholes or another direction")
    biases = np.zeros((2, 4 * hidden_size)) if bias is None else bias.reshape(2, -1)
    layer = LSTM(x.shape[-1], hidden_size)
    # ONNX orders the gates i, o, f, g, and refnet i, f, g, o.
    in_our_order = np.arange(4 * hidden_size).reshape(4, -1)[[0, 2, 3, 1]].ravel()
    arrays = (array[in_our_order] for array in (w[0], r[0], *biases))
    layer.load_params(dict(zip(layer.params, arrays, strict=True)))
    y, h, _ = map(np.asarray, layer.on(device)(x if layout else x.swapaxes(0, 1)))
    return y[:, :, None] if layout else h[None]  # the first output that ONNX's cases ask for


SPEC = Spec(
    name="lstm",
    docs=Docs(pytorch="`nn.LSTM(batch_first=True)`", flops="8 · (input + hidden) + 27 an output"),
    parameter_count=lambda options: (
        4 * options.hidden_size * (options.input_size + options.hidden_size)
    ),
    matrix_products=8,
    examples=examples,
    cases=cases,
    sizes=SIZES,
    conventions=[TAILS],
    torch=in_torch,
    from_onnx={"LSTM": from_onnx},
    benchmark=Benchmark(max_steps=32),
)
