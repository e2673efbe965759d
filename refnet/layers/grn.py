import math
import warnings
from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape, error_message
from refnet.core.initializers import Initializer, Seed, options_for_children
from refnet.core.layer import Backward, Grads, Layer, nested
from refnet.core.registry import register
from refnet.core.seeds import checked_seed, child_seed
from refnet.cpu.arithmetic import add_broadcast
from refnet.cpu.reduction import reduction_forward
from refnet.layers.activation import ActivationCache
from refnet.layers.dropout import Dropout, DropoutCache
from refnet.layers.elu import ELU
from refnet.layers.glu import GLU, GLUCache
from refnet.layers.layer_norm import LayerNorm, LayerNormCache
from refnet.layers.linear import Linear, LinearCache
from refnet.layers.relu import ReLU

ACTIVATIONS = {"elu": ELU, "relu": ReLU}


@cache_type
class GRNCache(NamedTuple):
    input_shape: Shape
    skip: LinearCache | None
    fc1: LinearCache
    context: LinearCache | None
    activation: ActivationCache
    fc2: LinearCache
    dropout: DropoutCache
    glu: GLUCache
    norm: LayerNormCache


@register("grn")
class GatedResidualNetwork(Layer):
    """The building block of the Temporal Fusion Transformer (Lim et al., equations 2 to 5).

        hidden = activation(fc1(x) + context(c))
        update = glu(dropout(fc2(hidden)))
        y      = norm(update + skip(x))

    x is flattened from `axis` on. `skip` is a Linear layer only if the width changes. A context of
    shape (batch, context_dim) is shared by all time steps of an input (batch, time, input_dim).
    """

    def __init__(
        self,
        input_dim: int,
        hidden_dim: int,
        output_dim: int,
        context_dim: int | None = None,
        activation: str = "elu",
        dropout: float = 0.05,
        eps: float = 1e-10,
        affine: bool = False,
        axis: int = -1,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.input_dim = checks.integer(self, "input_dim", input_dim, least=1)
        self.hidden_dim = checks.integer(self, "hidden_dim", hidden_dim, least=1)
        self.output_dim = checks.integer(self, "output_dim", output_dim, least=1)
        if context_dim is not None:
            context_dim = checks.integer(self, "context_dim", context_dim, least=1)
        self.context_dim = context_dim
        self.eps = checks.not_negative(self, "eps", eps)
        self.affine = checks.flag(self, "affine", affine)
        self.axis = checks.integer(self, "axis", axis)
        if output_dim == 1:
            warnings.warn(
                "GatedResidualNetwork: with output_dim=1 the output is constant, because layer "
                "norm takes a single value to 0. Follow a wider one with Linear(output_dim, 1)",
                stacklevel=3,  # past the wrapper that Layer puts around __init__
            )

        init = options_for_children(self, weight_init, bias_init, seed)
        self.skip = Linear(input_dim, output_dim, **init) if input_dim != output_dim else None
        self.fc1 = Linear(input_dim, hidden_dim, **init)
        self.context = Linear(context_dim, hidden_dim, bias=False, **init) if context_dim else None
        self.activation = ACTIVATIONS[checks.choice(self, "activation", activation, ACTIVATIONS)]()
        self.fc2 = Linear(hidden_dim, output_dim, **init)
        self.dropout = Dropout(checks.fraction(self, "dropout", dropout))
        self.glu = GLU(output_dim, **init)
        self.norm = LayerNorm(output_dim, eps, affine)

    def forward(
        self, x: Any, context: Any = None, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, GRNCache]:
        x, seed = self.take_input(x), checked_seed(self, seed)
        c = self.take_optional(context, "context")
        input_shape = x.shape
        leading = self.output_shape(*checks.shapes_of(x, c))[:-1]
        x = x.reshape(*leading, self.input_dim)

        residual, skip = self.skip.forward(x) if self.skip else (x, None)
        hidden, fc1 = self.fc1.forward(x)
        projection = None
        if self.context:
            shift, projection = self.context.forward(c)
            hidden = self._add_shift(hidden, shift)
        hidden, activation = self.activation.forward(hidden)
        update, fc2 = self.fc2.forward(hidden)
        update, dropout = self.dropout.forward(update, train=train, seed=child_seed(seed, 0))
        update, glu = self.glu.forward(update)
        y, norm = self.norm.forward(self.backend.add(update, residual))
        cache = GRNCache(input_shape, skip, fc1, projection, activation, fc2, dropout, glu, norm)
        return y, cache

    def backward(self, dy: Any, cache: GRNCache) -> Backward:
        check_cache(self, cache, GRNCache)
        dy = self.take_gradient(dy, cache.norm.x.shape, cache.norm.x.dtype)
        skip: Grads = {}
        context: Grads = {}
        dcontext: tuple[Tensor, ...] = ()

        (dsum,), norm = self.norm.backward(dy, cache.norm)
        (dupdate,), glu = self.glu.backward(dsum, cache.glu)
        (dupdate,), _ = self.dropout.backward(dupdate, cache.dropout)
        (dhidden,), fc2 = self.fc2.backward(dupdate, cache.fc2)
        (dhidden,), _ = self.activation.backward(dhidden, cache.activation)
        if self.context and cache.context:
            dshift = self._sum_to_shift(dhidden, (*cache.context.x.shape[:-1], self.hidden_dim))
            dcontext, context = self.context.backward(dshift, cache.context)
        (dx_via_fc1,), fc1 = self.fc1.backward(dhidden, cache.fc1)
        dx_via_skip = dsum
        if self.skip and cache.skip:
            (dx_via_skip,), skip = self.skip.backward(dsum, cache.skip)

        dx = self.backend.add(dx_via_fc1, dx_via_skip).reshape(cache.input_shape)
        grads = nested(skip=skip, fc1=fc1, context=context, fc2=fc2, glu=glu, norm=norm)
        return (dx, *dcontext), grads

    def _add_shift(self, hidden: Tensor, shift: Tensor) -> Tensor:
        outer, n, inner = _fold_shared(hidden.shape, shift.shape)
        folded = hidden.reshape(outer, n, inner), shift.reshape(outer, 1, inner)
        return self.backend.run(add_broadcast, *folded).reshape(hidden.shape)

    def _sum_to_shift(self, dhidden: Tensor, shape: Shape) -> Tensor:
        folded = dhidden.reshape(_fold_shared(dhidden.shape, shape))
        return self.backend.run(reduction_forward, folded, "sum", 1.0).reshape(shape)

    def output_shape(self, x: Shape, context: Shape | None = None) -> Shape:
        x = checks.shape(self, "x", x)
        leading = checks.leading_axes(self, "x", x, self.axis, self.input_dim)
        check_context(self, context, self.context_dim, x, leading)
        return (*leading, self.output_dim)

    def flops(self, x: Shape, context: Shape | None = None) -> int:
        y = self.output_shape(x, context)
        x, hidden = (*y[:-1], self.input_dim), (*y[:-1], self.hidden_dim)
        total = self.fc1.flops(x) + self.activation.flops(hidden) + self.fc2.flops(hidden)
        total += self.dropout.flops(y) + self.glu.flops(y) + math.prod(y) + self.norm.flops(y)
        if self.skip:
            total += self.skip.flops(x)
        if self.context and context:
            total += self.context.flops(context) + math.prod(hidden)
        return total


def check_context(
    owner: object, context: Shape | None, context_dim: int | None, x: Shape, leading: Shape
) -> None:
    if context_dim is None:
        if context is not None:
            expected = "none, since context_dim is None"
            raise ValueError(error_message(owner, "context", "was given", expected))
    elif context is None:
        expected = f"one, since context_dim is {context_dim}"
        raise ValueError(error_message(owner, "context", "is missing", expected))
    else:
        context = checks.shape(owner, "context", context)
        own = _own_axes(context)
        if context[-1:] != (context_dim,) or own != leading[: len(own)]:
            fitting = [(*leading[:n], context_dim) for n in range(len(leading), -1, -1)]
            expected = f"{' or '.join(map(str, fitting))} for an input of shape {x}"
            raise ValueError(error_message(owner, "context", f"has shape {context}", expected))


def _own_axes(context: Shape) -> Shape:
    """The leading axes along which a context varies. It is shared along the input's later ones."""
    axes = context[:-1]
    while axes[-1:] == (1,):
        axes = axes[:-1]
    return axes


def _fold_shared(hidden: Shape, shift: Shape) -> tuple[int, int, int]:
    return checks.fold(hidden, len(_own_axes(shift)), len(hidden) - 2)
