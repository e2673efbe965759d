from collections.abc import Iterator
from typing import Any

from refnet.core.checks import Shape
from refnet.core.layer import Backward, Layer
from refnet.testing.cases.patterns import FEW_WIDTHS
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.operators.shared.products import (
    EXACT_KINDS,
    PRODUCT_KINDS,
    factors,
    product_work,
)
from refnet.testing.spec import Outputs, Spec


class MatMul(Layer):
    """The product of two matrices."""

    def forward(self, a: Any, b: Any, **_: Any) -> tuple[Any, Any]:
        return a @ b, (a, b)

    def backward(self, dy: Any, cache: Any) -> Backward:
        a, b = cache
        return (dy @ b.T, a.T @ dy), {}

    def output_shape(self, a: Shape, b: Shape) -> Shape:
        return a[0], b[1]


def hard_products(request: CaseRequest) -> Iterator[CaseInputs]:
    for kind in (*PRODUCT_KINDS, *EXACT_KINDS):
        lengths = (4099, 32_769) if kind in EXACT_KINDS else FEW_WIDTHS
        for case in request.draw(kind, *({"m": 3, "k": k} for k in lengths)):
            m, k, n = case.sizes.values()
            a, b = factors(case, (m, k), (n, k))
            yield case._replace(inputs=(a, b.T))


def work(sizes: dict[str, int], budget: float) -> float:
    return product_work(*sizes.values())


SPEC = Spec(
    name="matmul",
    layer_class=MatMul,
    inputs=Inputs("m k, k n", ("one-hot", "constant", "padding"), work=work, extra=hard_products),
    outputs=Outputs(exact_on_integers=lambda layer: True),
)
