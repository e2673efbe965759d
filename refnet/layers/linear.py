import math
from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.initializers import Initializer, Seed, generator, initialize
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.cpu.linear import linear_backward, linear_forward


@cache_type
class LinearCache(NamedTuple):
    x: Tensor
    weight: Tensor


@register("linear")
class Linear(Layer):
    """x @ weight.T + bias, with the axes from `axis` on flattened into `in_features`.

    weight: (out_features, in_features). bias: (out_features,).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        axis: int = -1,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.in_features = fan_in = checks.integer(self, "in_features", in_features, least=1)
        self.out_features = fan_out = checks.integer(self, "out_features", out_features, least=1)
        self.bias = checks.flag(self, "bias", bias)
        self.axis = checks.integer(self, "axis", axis)

        rng = generator(self, seed)
        shape = (fan_out, fan_in)
        params = {"weight": initialize(self, "weight_init", weight_init, shape, fan_in, rng)}
        if bias:
            params["bias"] = initialize(self, "bias_init", bias_init, (fan_out,), fan_in, rng)
        self.params = params

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, LinearCache]:
        x = self.take_input(x)
        shape = self.output_shape(x.shape)
        weight, bias = self._param("weight"), self._param("bias") if self.bias else None
        y = self.backend.run(linear_forward, x.reshape(-1, self.in_features), weight, bias)
        return y.reshape(shape), LinearCache(x, weight)

    def backward(self, dy: Any, cache: LinearCache) -> Backward:
        check_cache(self, cache, LinearCache)
        x, weight = cache
        dy = self.take_gradient(dy, self.output_shape(x.shape), x.dtype)
        dx, dweight, dbias = self.backend.run(
            linear_backward,
            dy.reshape(-1, self.out_features),
            x.reshape(-1, self.in_features),
            weight,
            self.bias,
        )
        grads = {"weight": dweight, "bias": dbias} if self.bias else {"weight": dweight}
        return (dx.reshape(x.shape),), grads

    def output_shape(self, x: Shape) -> Shape:
        x = checks.shape(self, "x", x)
        return (*checks.leading_axes(self, "x", x, self.axis, self.in_features), self.out_features)

    def flops(self, x: Shape) -> int:
        return math.prod(self.output_shape(x)) * (2 * self.in_features + self.bias)
