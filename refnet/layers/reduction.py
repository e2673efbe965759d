import math
from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape, error_message
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.cpu.reduction import reduction_backward, reduction_forward

OPS = ("sum", "mean", "asum", "sumsq", "min", "max")


@cache_type
class ReductionCache(NamedTuple):
    x: Tensor
    y: Tensor


@register("reduction")
class Reduction(Layer):
    """coeff * op(x) over the axes from `axis` to `end_axis`, both included: by default, all.

    `op` is sum, mean, asum (of |x|), sumsq (of x²), min or max. Tied extremes share the gradient.
    """

    def __init__(
        self, op: str = "sum", axis: int = 0, coeff: float = 1.0, end_axis: int = -1
    ) -> None:
        self.op = checks.choice(self, "op", op, OPS)
        self.axis = checks.integer(self, "axis", axis)
        self.coeff = checks.number(self, "coeff", coeff)
        self.end_axis = checks.integer(self, "end_axis", end_axis)

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, ReductionCache]:
        x = self.take_input(x)
        folded, kept = self._fold(x.shape)
        y = self.backend.run(reduction_forward, x.reshape(folded), self.op, self.coeff).reshape(
            kept
        )
        return y, ReductionCache(x, y)

    def backward(self, dy: Any, cache: ReductionCache) -> Backward:
        check_cache(self, cache, ReductionCache)
        x, y = cache
        (outer, n, inner), _ = self._fold(x.shape)
        dx = self.backend.run(
            reduction_backward,
            self.take_gradient(dy, y.shape, y.dtype).reshape(outer, 1, inner),
            x.reshape(outer, n, inner),
            y.reshape(outer, 1, inner),
            self.op,
            self.coeff,
        )
        return (dx.reshape(x.shape),), {}

    def _fold(self, shape: Shape) -> tuple[tuple[int, int, int], Shape]:
        """The shape as (outer, n, inner), and without the reduced axes."""
        first = checks.axis_of(self, "axis", self.axis, shape)
        last = checks.axis_of(self, "end_axis", self.end_axis, shape)
        if last < first:
            expected = f"axis {self.axis} or a later one, for an input of shape {shape}"
            raise ValueError(error_message(self, "end_axis", f"is {self.end_axis}", expected))
        folded = checks.fold(shape, first, last)
        if folded[1] == 0 and self.op in ("min", "max"):
            expected = f"at least one element to take the {self.op} of"
            raise ValueError(error_message(self, "x", f"has shape {shape}", expected))
        return folded, shape[:first] + shape[last + 1 :]

    def output_shape(self, x: Shape) -> Shape:
        return self._fold(checks.shape(self, "x", x))[1]

    def flops(self, x: Shape) -> int:
        self.output_shape(x)
        return (2 if self.op in ("asum", "sumsq") else 1) * math.prod(x)
