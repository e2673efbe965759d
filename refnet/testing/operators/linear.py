from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from refnet.layers.linear import Linear
from refnet.testing.cases.request import MAX_WIDTH_OF_MANY_ROWS, CaseInputs, CaseRequest, from_axis
from refnet.testing.cases.rows import FEW_WIDTHS, MATRIX_SIDES, ordinary
from refnet.testing.sizes import Size, Sizes, SizeSpec
from refnet.testing.spec import Docs, Example, OnnxNode, Spec, UnsupportedNode


def examples(rows: int, cols: int) -> Iterator[Example]:
    yield Example("matrix", [(rows, cols)], {"in_features": cols, "out_features": rows + 2})
    options = {"in_features": 5 * rows, "out_features": 4, "axis": 1, "bias": False}
    yield Example("flattening", [(2, rows, 5)], options)


def measure(case: CaseInputs) -> Sizes:
    return {"rows": case.inputs[0].size // case.options["in_features"], **case.options}


def work(sizes: Sizes) -> float:
    m, k, n = sizes.values()
    return (m * k + k * n + m * n) / 2 + m * k * n / 200


SIZES = SizeSpec(
    {
        "rows": Size(4097),
        "in_features": Size(16_385, is_width=True),
        "out_features": Size(16_385, is_width=True),
    },
    measure,
    work,
    max_work=900_000,
    implied_rules=CaseRequest.sizes_in_options,
)


def hard_products(kind: str, rng: Generator, rows: int, n: int, outputs: int) -> tuple[Any, Any]:
    """x and the weight, for the kinds in which the two have to suit each other."""
    x, weight = rng.normal(size=(rows, n)), rng.normal(size=(outputs, n))
    if kind == "large-sum":  # each product overflows float16, and the second half cancels the first
        signs = np.sign(np.arange(n) - (n - 1) / 2)
        return np.full((rows, n), 320.0), 256 * signs + 2 * np.rint(weight)
    if kind == "tiny":  # each product underflows in float16, and their sum does not
        return np.abs(x) * 2.0**-11, np.abs(weight) * 2.0**-12
    if kind == "wide-range":  # one scale for the whole tensor would lose the small rows
        return x * np.resize([2.0**-10, 1, 2.0**8], (rows, 1)), weight / np.sqrt(n)
    # A kernel that fills up a tile from the next row, and multiplies that by 0, spreads the NaN.
    if kind == "nan":
        x[rows // 2, 0] = weight[outputs // 2, 0] = np.nan
    return x, weight


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    fan_in, axis = request.option("in_features"), request.option("axis")

    def case(kind: str, x: np.ndarray, outputs: int) -> CaseInputs:
        sizes = {"in_features": x.shape[-1], "out_features": outputs}
        return CaseInputs(kind, max(sizes.values()), (from_axis(x, axis),), sizes)

    def fitted(kind: str, rows: int, n: int, outputs: int) -> list[int]:
        sizes = list(request.fit(rows=rows, in_features=n, out_features=outputs).values())
        request.check_fits(kind, *sorted(sizes)[1:])
        return sizes

    kinds = ("one-hot", "integers", "constant", "padding", "long-sum")
    for kind, rng, x in request.rows(*kinds, width=fan_in, size="in_features"):
        n = x.shape[-1]
        outputs = request.fit(in_features=n, out_features=min(n, 5))["out_features"]
        if kind in ("integers", "long-sum") and request.wants(kind, outputs):
            request.check_fits(kind, outputs, n)
            weight = rng.choice([1.0, 2.0] if kind == "integers" else [0.5], (outputs, n))
            yield case(kind, x, outputs)._replace(params={"weight": weight})
        elif kind != "many-rows" or outputs <= MAX_WIDTH_OF_MANY_ROWS:
            yield case(kind, x, outputs)
    for side in MATRIX_SIDES:
        rows, n, outputs = fitted("random", side, side, side)
        yield case("random", request.rng("square", side).normal(size=(rows, n)), outputs)
    for kind in ("large-sum", "tiny", "wide-range", "nan"):
        for sizes in dict.fromkeys(tuple(fitted(kind, 3, n, 5)) for n in FEW_WIDTHS):
            x, weight = hard_products(kind, request.rng(kind, sizes), *sizes)
            yield case(kind, x, len(weight))._replace(
                params={"weight": weight, "bias": np.zeros(len(weight))}
            )

    # The parameters' gradients are sums too, down the columns.
    rows, n, outputs = request.fit(rows=4096, in_features=8, out_features=8).values()
    if axis != 0 and max(n, outputs) <= 256:
        x = request.rng("long-sum").normal(size=(rows, n))
        yield case("long-sum", x, outputs)._replace(dy=1.0)
    for named in request.sweep():
        rows, n, outputs = named.values()
        yield case("sizes", ordinary(request.rng("sizes", named), (rows, n)), outputs)


def child_in_torch(torch: Any, params: dict[str, Any], child: str, x: Any) -> Any:
    """The Linear whose parameters' names start with `child`, such as "fc1."."""
    return torch.nn.functional.linear(x, params[f"{child}weight"], params.get(f"{child}bias"))


def from_gemm(
    device: str,
    a: Any,
    b: Any,
    c: Any = 0.0,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    x, weight = a.swapaxes(-1, -2) if transA else a, b if transB else b.T
    out_features, in_features = weight.shape
    if in_features == 0:
        raise UnsupportedNode("no input features")
    if np.size(c) not in (1, out_features):
        raise UnsupportedNode("a bias for each row")
    layer = Linear(in_features, out_features)
    layer.load_params({"weight": alpha * weight, "bias": beta * np.resize(c, out_features)})
    return layer.on(device)(x)


SPEC = Spec(
    name="linear",
    docs=Docs(
        pytorch="`nn.Linear` on `x.flatten(axis)`",
        caffe="`InnerProduct`",
        flops="2 · in an output, +1 with a bias",
    ),
    parameter_count=lambda options: options.in_features * options.out_features,
    matrix_products=1,
    examples=examples,
    cases=cases,
    sizes=SIZES,
    exact_on_integers=lambda layer: True,
    torch=lambda torch, layer, params, x: child_in_torch(torch, params, "", x.flatten(layer.axis)),
    to_onnx=lambda layer: OnnxNode("Gemm", {"transB": 1}),
    from_onnx={"Gemm": from_gemm},
)
