import math
from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.inputs import as_type_of
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.cpu.swiglu import swiglu_backward, swiglu_forward


@cache_type
class SwiGLUCache(NamedTuple):
    gate: Tensor
    up: Tensor


@register("swiglu")
class SwiGLU(Layer):
    """silu(gate) * up, for arrays of one shape. In Llama each is a linear map of the same input."""

    def forward(
        self, gate: Any, up: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, SwiGLUCache]:
        gate = self.take_input(gate, "gate")
        up = as_type_of(self, "up", up, self.backend, "gate", gate.dtype)
        shape = self.output_shape(gate.shape, up.shape)
        y = self.backend.run(swiglu_forward, gate.reshape(-1), up.reshape(-1))
        return y.reshape(shape), SwiGLUCache(gate, up)

    def backward(self, dy: Any, cache: SwiGLUCache) -> Backward:
        check_cache(self, cache, SwiGLUCache)
        gate, up = cache
        dy = self.take_gradient(dy, gate.shape, gate.dtype)
        dgate, dup = self.backend.run(
            swiglu_backward, dy.reshape(-1), gate.reshape(-1), up.reshape(-1)
        )
        return (dgate.reshape(gate.shape), dup.reshape(up.shape)), {}

    def output_shape(self, gate: Shape, up: Shape) -> Shape:
        return checks.matching(self, "up", up, *checks.shape(self, "gate", gate))

    def flops(self, gate: Shape, up: Shape) -> int:
        return 5 * math.prod(self.output_shape(gate, up))
