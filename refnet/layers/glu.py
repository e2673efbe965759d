import math
from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.initializers import Initializer, Seed, options_for_children
from refnet.core.layer import Backward, Layer, nested
from refnet.core.registry import register
from refnet.layers.activation import ActivationCache
from refnet.layers.linear import Linear, LinearCache
from refnet.layers.sigmoid import Sigmoid


@cache_type
class GLUCache(NamedTuple):
    openness: Tensor  # sigmoid(gate(x)), from 0 for shut to 1 for open
    content: Tensor  # value(x)
    gate: LinearCache
    sigmoid: ActivationCache
    value: LinearCache


@register("glu")
class GLU(Layer):
    """The gated linear unit (Dauphin et al., 2017): sigmoid(gate(x)) * value(x).

    `gate` and `value` are square Linear layers. The backward pass is written out, as a lesson: it
    is the forward pass read from its end, which is what a `Tape` does by itself.
    """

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
        check_cache(self, cache, GLUCache)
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
