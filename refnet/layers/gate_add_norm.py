import math
from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested
from refnet.layers.checks import Shape
from refnet.layers.dropout import Dropout, DropoutCache
from refnet.layers.glu import GLU, GLUCache
from refnet.layers.initializers import Initializer, Seed, options_for_children
from refnet.layers.layer_norm import LayerNorm, LayerNormCache
from refnet.layers.registry import register
from refnet.layers.seeds import checked_seed, child_seed


class GateAddNormCache(NamedTuple):
    dropout: DropoutCache
    glu: GLUCache
    norm: LayerNormCache


@register("gate_add_norm")
class GateAddNorm(Layer):
    """norm(glu(dropout(x)) + residual): a skip connection that can shut the long way off.

    x, residual: (..., features).
    """

    def __init__(
        self,
        features: int,
        dropout: float = 0.0,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.features = checks.integer(self, "features", features, least=1)
        self.dropout = Dropout(checks.fraction(self, "dropout", dropout))
        self.glu = GLU(features, **options_for_children(self, weight_init, bias_init, seed))
        self.norm = LayerNorm(features)

    def forward(
        self, x: Any, residual: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, GateAddNormCache]:
        x, residual = self.take_input(x), self.take_input(residual, "residual")
        self.output_shape(x.shape, residual.shape)
        seed = checked_seed(self, seed)

        update, dropout = self.dropout.forward(x, train=train, seed=child_seed(seed, 0))
        update, glu = self.glu.forward(update)
        y, norm = self.norm.forward(self.backend.add(update, residual))
        return y, GateAddNormCache(dropout, glu, norm)

    def backward(self, dy: Any, cache: GateAddNormCache) -> Backward:
        self._check_cache(cache, GateAddNormCache)
        dy = self.take_gradient(dy, cache.norm.x.shape, cache.norm.x.dtype)

        (dsum,), norm = self.norm.backward(dy, cache.norm)
        (dupdate,), glu = self.glu.backward(dsum, cache.glu)
        (dx,), _ = self.dropout.backward(dupdate, cache.dropout)
        return (dx, dsum), nested(glu=glu, norm=norm)

    def output_shape(self, x: Shape, residual: Shape) -> Shape:
        x = checks.matching(self, "x", x, ..., self.features)
        return checks.matching(self, "residual", residual, *x)

    def flops(self, x: Shape, residual: Shape) -> int:
        y = self.output_shape(x, residual)
        return self.dropout.flops(y) + self.glu.flops(y) + math.prod(y) + self.norm.flops(y)
