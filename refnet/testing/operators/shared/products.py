"""What linear layers, convolutions and matrix products share: their cost and their hard values."""

from typing import Any

import numpy as np

from refnet.core.checks import Shape
from refnet.testing.cases.request import CaseInputs

# In these kinds the two factors have to suit each other.
PRODUCT_KINDS = ("large-sum", "tiny", "wide-range", "nan")
# In these every sum is exact, so that one lost term among thousands shows.
EXACT_KINDS = ("integers", "long-sum")


def product_work(m: int, k: int, n: int) -> float:
    return (m * k + k * n + m * n) / 2 + m * k * n / 200


def factors(case: CaseInputs, x_shape: Shape, weight_shape: Shape) -> tuple[Any, Any]:
    """x and the weight, for the kinds above. Both are summed along their second axis, at least."""
    kind, rng = case.kind, case.rng
    x, weight = rng.normal(size=x_shape), rng.normal(size=weight_shape)
    if kind == "integers":
        return rng.choice([-1.0, 1, 2, 3], x_shape), rng.choice([1.0, 2], weight_shape)
    if kind == "long-sum":
        return np.ones(x_shape), np.full(weight_shape, 0.5)
    if (
        kind == "large-sum"
    ):  # Each product overflows float16, and the second half cancels the first.
        signs = np.sign(np.indices(weight_shape, sparse=True)[1] - (weight_shape[1] - 1) / 2)
        return np.full(x_shape, 320.0), 256 * signs + 2 * np.rint(weight) / weight[0, 0].size
    if kind == "tiny":  # Each product underflows in float16, and their sum does not.
        return np.abs(x) * 2.0**-11, np.abs(weight) * 2.0**-12
    if kind == "wide-range":  # One scale for the whole tensor would lose the small rows.
        x *= np.array([2.0**-10, 1, 2.0**8])[np.indices(x_shape, sparse=True)[0] % 3]
    # A kernel that fills up a tile from the next row, and multiplies that by 0, spreads the NaN.
    if kind == "nan":
        x[len(x) // 2].flat[0] = x[0].flat[-1 - x[0, 0].size // 2] = np.nan
        if weight.ndim == 2:  # In a convolution, NaN times the padding may or may not be computed.
            weight[len(weight) // 2, 0] = np.nan
    return x, weight / np.sqrt(weight[0].size)


def with_weight(case: CaseInputs, weight_shape: Shape) -> CaseInputs:
    """The case with its x and its weight from `factors`, if it is of their kinds."""
    if case.kind not in (*PRODUCT_KINDS, *EXACT_KINDS):
        return case
    x, weight = factors(case, case.inputs[0].shape, weight_shape)
    # A bias would make the sum of integers inexact, and would hide the sum of tiny products.
    return case._replace(inputs=(x,), params={"weight": weight, "bias": np.zeros(len(weight))})
