from typing import Any, NamedTuple

from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.layer import Backward, Layer
from refnet.cpu.weighted_sum import weighted_sum_backward, weighted_sum_forward


@cache_type
class WeightedSumCache(NamedTuple):
    x: Tensor
    weights: Tensor


class WeightedSum(Layer):
    """sum(weights[v] * x[v]) over v: the last step of variable selection, which checks the shapes.

    x: (..., n, features). weights: (..., n). y: (..., features).
    """

    def forward(
        self, x: Any, weights: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, WeightedSumCache]:
        x, weights = self.take_input(x), self.take_input(weights, "weights")
        *leading, n, features = x.shape
        y = self.backend.run(
            weighted_sum_forward, x.reshape(-1, n, features), weights.reshape(-1, 1, n)
        )
        return y.reshape(*leading, features), WeightedSumCache(x, weights)

    def backward(self, dy: Any, cache: WeightedSumCache) -> Backward:
        check_cache(self, cache, WeightedSumCache)
        x, weights = cache
        *leading, n, features = x.shape
        dx, dweights = self.backend.run(
            weighted_sum_backward,
            self.take_gradient(dy, (*leading, features), x.dtype).reshape(-1, 1, features),
            x.reshape(-1, n, features),
            weights.reshape(-1, 1, n),
        )
        return (dx.reshape(x.shape), dweights.reshape(weights.shape)), {}
