import math
import warnings
from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested, numbered
from refnet.layers.checks import Shape
from refnet.layers.grn import GatedResidualNetwork, GRNCache, check_context
from refnet.layers.initializers import Initializer, Seed, options_for_children
from refnet.layers.normalizer import NormalizerCache
from refnet.layers.registry import register
from refnet.layers.seeds import checked_seed, child_seed
from refnet.layers.softmax import Softmax
from refnet.layers.stacking import stack, unstack


class VariableSelectionCache(NamedTuple):
    weights: Tensor  # (..., variables): how much each counts, adding up to 1
    candidates: Tensor  # (..., variables, features)
    scorer: GRNCache
    softmax: NormalizerCache
    transforms: tuple[GRNCache, ...]


@register("variable_selection")
class VariableSelectionNetwork(Layer):
    """A learned, weighted choice among variables, from the Temporal Fusion Transformer.

        weights = softmax(scorer(x, context))          from all the variables together
        y = sum(weights[v] * transforms[v](x[v]))      over the variables v

    The scorer and the transforms are gated residual networks.
    x: (..., variables, features). y: (..., features).
    """

    def __init__(
        self,
        variables: int,
        features: int,
        context_dim: int | None = None,
        dropout: float = 0.0,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.variables = checks.integer(self, "variables", variables, least=1)
        self.features = checks.integer(self, "features", features, least=2)
        if context_dim is not None:
            context_dim = checks.integer(self, "context_dim", context_dim, least=1)
        self.context_dim = context_dim

        options = options_for_children(self, weight_init, bias_init, seed)
        options |= {"dropout": checks.fraction(self, "dropout", dropout)}
        options |= {"eps": 1e-5, "affine": True}
        with warnings.catch_warnings():  # a lone variable's weight is meant to be constant
            warnings.filterwarnings("ignore", "GatedResidualNetwork: with output_dim=1")
            self.scorer = GatedResidualNetwork(
                variables * features, features, variables, context_dim, axis=-2, **options
            )
        self.softmax = Softmax()
        self.transforms = [
            GatedResidualNetwork(features, features, features, **options) for _ in range(variables)
        ]

    def forward(
        self, x: Any, context: Any = None, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, VariableSelectionCache]:
        x, context = self.take_input(x), self.take_optional(context, "context")
        shape, seed = self.output_shape(*checks.shapes_of(x, context)), checked_seed(self, seed)

        scores, scorer = self.scorer.forward(x, context, train=train, seed=child_seed(seed, 0))
        weights, softmax = self.softmax.forward(scores)
        results = [
            self.transforms[v].forward(variable, train=train, seed=child_seed(seed, 1 + v))
            for v, variable in enumerate(unstack(self.backend, x))
        ]
        vectors, transforms = zip(*results, strict=True)
        candidates = stack(self.backend, vectors)
        y = self.backend.weighted_sum_forward(*self._folded(candidates, weights)).reshape(shape)
        return y, VariableSelectionCache(weights, candidates, scorer, softmax, transforms)

    def backward(self, dy: Any, cache: VariableSelectionCache) -> Backward:
        self._check_cache(cache, VariableSelectionCache)
        weights, candidates = cache.weights, cache.candidates
        dy = self.take_gradient(dy, (*weights.shape[:-1], self.features), weights.dtype)

        dcandidates, dweights = self.backend.weighted_sum_backward(
            dy.reshape(-1, 1, self.features), *self._folded(candidates, weights)
        )
        results = [
            self.transforms[v].backward(dvector, cache.transforms[v])
            for v, dvector in enumerate(
                unstack(self.backend, dcandidates.reshape(candidates.shape))
            )
        ]
        dx_via_transforms = stack(self.backend, [dvariable for (dvariable,), _ in results])
        (dscores,), _ = self.softmax.backward(dweights.reshape(weights.shape), cache.softmax)
        (dx_via_scorer, *dcontext), scorer = self.scorer.backward(dscores, cache.scorer)

        dx = self.backend.add(dx_via_scorer, dx_via_transforms)
        transforms = numbered(grads for _, grads in results)
        return (dx, *dcontext), nested(scorer=scorer, transforms=transforms)

    def _folded(self, candidates: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        n = self.variables
        return candidates.reshape(-1, n, self.features), weights.reshape(-1, 1, n)

    def output_shape(self, x: Shape, context: Shape | None = None) -> Shape:
        x = checks.matching(self, "x", x, ..., self.variables, self.features)
        check_context(self, context, self.context_dim, x, x[:-2])
        return (*x[:-2], self.features)

    def flops(self, x: Shape, context: Shape | None = None) -> int:
        y = self.output_shape(x, context)
        weights = self.scorer.flops(x, context) + self.softmax.flops(x[:-1])
        return weights + sum(grn.flops(y) for grn in self.transforms) + 2 * math.prod(x)
