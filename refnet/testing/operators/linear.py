from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.layers.linear import Linear
from refnet.testing.cases.patterns import FEW_WIDTHS
from refnet.testing.cases.request import LARGEST, CaseInputs, CaseRequest, Inputs
from refnet.testing.operators.shared.products import (
    EXACT_KINDS,
    PRODUCT_KINDS,
    product_work,
    with_weight,
)
from refnet.testing.operators.shared.rows import from_axis
from refnet.testing.spec import (
    Benchmark,
    Docs,
    Example,
    OnnxNode,
    Outputs,
    Peers,
    Spec,
    UnsupportedNode,
)


def examples(rows: int, cols: int) -> Iterator[Example]:
    yield Example("matrix", [(rows, cols)], {"in_features": cols, "out_features": rows + 2})
    options = {"in_features": 5 * rows, "out_features": 4, "axis": 1, "bias": False}
    yield Example("flattening", [(2, rows, 5)], options)


def hard_products(request: CaseRequest) -> Iterator[CaseInputs]:
    for kind in PRODUCT_KINDS:
        yield from request.draw(kind, *({"rows": 3, "in_features": n} for n in FEW_WIDTHS))


def with_a_weight(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    rows, n, outputs = case.sizes.values()
    request.check_fits(case.kind, outputs, max(rows, n))
    yield from_axis(with_weight(case, (outputs, n)), request.option("axis"))


INPUTS = Inputs(
    "... in_features",
    ("one-hot", "constant", "padding", *EXACT_KINDS),
    largest={"out_features": LARGEST},
    widths=["in_features", "out_features"],
    options={"in_features": "in_features", "out_features": "out_features"},
    work=lambda sizes, budget: product_work(*sizes.values()),
    extra=hard_products,
    finish=with_a_weight,
)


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
    inputs=INPUTS,
    outputs=Outputs(exact_on_integers=lambda layer: True),
    examples=examples,
    peers=Peers(
        torch=lambda torch, layer, params, x: child_in_torch(
            torch, params, "", x.flatten(layer.axis)
        ),
        to_onnx=lambda layer: OnnxNode("Gemm", {"transB": 1}),
        from_onnx={"Gemm": from_gemm},
    ),
    benchmark=Benchmark(matrix_products=1),
)
