from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.layers.lstm import LSTM
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.conventions import TAILS
from refnet.testing.sizes import Sizes
from refnet.testing.spec import Benchmark, Docs, Example, Peers, Spec, UnsupportedNode


def examples(rows: int, cols: int) -> Iterator[Example]:
    sizes = {"input_size": 5, "hidden_size": 3}
    yield Example("from zero", [(rows, 1, 5)], sizes)
    yield Example("from a state", [(2, min(rows, 4), 5), (2, 3), (2, 3)], sizes)


def work(sizes: Sizes, budget: float) -> float:
    """A step takes a hundred small operations, whatever its size."""
    batch, steps, features, hidden = sizes.values()
    step = 3000 + batch * (8 * hidden + features) + hidden * hidden
    return steps * step + 4 * hidden * (features + hidden)


def growing_states(request: CaseRequest) -> Iterator[CaseInputs]:
    # With its gates open, a cell gains or loses 1 at each step, and remembers the first step.
    wanted = ({"steps": 120, "hidden_size": 3}, {"steps": 50, "hidden_size": 33})
    for case in request.draw("growing", *wanted):
        candidate = np.resize([8.0, -8.0], case.sizes["hidden_size"])
        gates = [np.abs(candidate), np.abs(candidate), candidate, 0 * candidate]
        yield case._replace(params={"bias_ih": np.concatenate(gates)})
    for case in request.draw("growing", {"steps": 2}):
        x, h, c = case.inputs
        yield case._replace(inputs=(x, h, 1000 * c))


def unless_too_large(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    request.check_fits(case.kind, *case.inputs[0].shape[:2], 4 * case.sizes["hidden_size"])
    yield case


INPUTS = Inputs(
    "batch steps input_size, batch hidden_size: constant -1 to 1, batch hidden_size: constant",
    ("tails", "overflow"),
    without=["long-sum"],
    largest={"batch": 1025, "input_size": 4097, "hidden_size": 257},
    usual={"batch": 2, "steps": 3},
    widths=["hidden_size", "steps"],
    options={"input_size": "input_size", "hidden_size": "hidden_size"},
    work=work,
    extra=growing_states,
    finish=unless_too_large,
)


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
    inputs=INPUTS,
    conventions=[TAILS],
    examples=examples,
    peers=Peers(
        torch=in_torch,
        from_onnx={"LSTM": from_onnx},
    ),
    benchmark=Benchmark(matrix_products=8, max_steps=32),
)
