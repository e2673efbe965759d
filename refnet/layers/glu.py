import math
from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.activation import ActivationCache
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested
from refnet.layers.checks import Shape
from refnet.layers.initializers import Initializer, Seed, options_for_children
from refnet.layers.linear import Linear, LinearCache
from refnet.layers.registry import register
from refnet.layers.sigmoid import Sigmoid


class GLUCache(NamedTuple):
    openness: Tensor  # sigmoid(gate(x)), from 0 for shut to 1 for open
    content: Tensor  # value(x)
    gate: LinearCache
    sigmoid: ActivationCache
    value: LinearCache


@register("glu")
class GLU(Layer):
    """The gated linear unit, sigmoid(gate(x)) * value(x), from two square Linear layers."""

    def __init__(
        self,
        features: int,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.features = checks.integer(self, "features", features, least=1)
        init = options_for_children(self, weight_init, bias_init, seed)
        self.gate = Linear(features, features, **init)
        self.sigmoid = Sigmoid()
        self.value = Linear(features, features, **init)

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, GLUCache]:
        x = self.take_input(x)
        self.output_shape(x.shape)
        logits, gate = self.gate.forward(x)
        openness, sigmoid = self.sigmoid.forward(logits)
        content, value = self.value.forward(x)
        y = self.backend.multiply(openness, content)
        return y, GLUCache(openness, content, gate, sigmoid, value)

    def backward(self, dy: Any, cache: GLUCache) -> Backward:
        self._check_cache(cache, GLUCache)
        dy = self.take_gradient(dy, cache.content.shape, cache.content.dtype)
        dopenness = self.backend.multiply(dy, cache.content)
        dcontent = self.backend.multiply(dy, cache.openness)
        (dx_via_value,), value = self.value.backward(dcontent, cache.value)
        (dlogits,), _ = self.sigmoid.backward(dopenness, cache.sigmoid)
        (dx_via_gate,), gate = self.gate.backward(dlogits, cache.gate)
        return (self.backend.add(dx_via_gate, dx_via_value),), nested(gate=gate, value=value)

    def output_shape(self, x: Shape) -> Shape:
        x = checks.shape(self, "x", x)
        return (*checks.leading_axes(self, "x", x, -1, self.features), self.features)

    def flops(self, x: Shape) -> int:
        x = self.output_shape(x)
        return self.gate.flops(x) + self.sigmoid.flops(x) + self.value.flops(x) + math.prod(x)
