import math
import warnings
from typing import Any

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.checks import Shape
from refnet.core.initializers import Initializer, Seed, options_for_children
from refnet.core.layer import Layer
from refnet.core.registry import register
from refnet.core.tape import Tape, TapeCache
from refnet.layers.grn import GatedResidualNetwork, check_context
from refnet.layers.softmax import Softmax
from refnet.layers.weighted_sum import WeightedSum


@register("variable_selection")
class VariableSelectionNetwork(Layer):
    """A learned, weighted choice among variables, from the Temporal Fusion Transformer.

        weights = softmax(scorer(x, context))          from all the variables together
        y = sum(weights[v] * transforms[v](x[v]))      over the variables v

    The scorer and the transforms are gated residual networks.
    x: (..., variables, features). y: (..., features). cache.weights: (..., variables).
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
        with warnings.catch_warnings():  # With one variable, a constant weight is right.
            warnings.filterwarnings("ignore", "GatedResidualNetwork: with output_dim=1")
            self.scorer = GatedResidualNetwork(
                variables * features, features, variables, context_dim, axis=-2, **options
            )
        self.softmax = Softmax()
        self.transforms = [
            GatedResidualNetwork(features, features, features, **options) for _ in range(variables)
        ]
        self.weighted_sum = WeightedSum()

    def forward(
        self, x: Any, context: Any = None, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, TapeCache]:
        tape = Tape(self, train, seed)
        x = tape.input(x)
        context = None if context is None else tape.input(context, "context")
        self.output_shape(*checks.shapes_of(x, context))

        scores = self.scorer(x, context)
        vectors = [grn(v) for grn, v in zip(self.transforms, x.unstack(axis=-2), strict=True)]
        weights = self.softmax(scores)
        y = self.weighted_sum(tape.stack(vectors, axis=-2), weights)
        return tape.finish(y, weights=weights)

    def output_shape(self, x: Shape, context: Shape | None = None) -> Shape:
        x = checks.matching(self, "x", x, ..., self.variables, self.features)
        check_context(self, context, self.context_dim, x, x[:-2])
        return (*x[:-2], self.features)

    def flops(self, x: Shape, context: Shape | None = None) -> int:
        y = self.output_shape(x, context)
        weights = self.scorer.flops(x, context) + self.softmax.flops(x[:-1])
        return weights + sum(grn.flops(y) for grn in self.transforms) + 2 * math.prod(x)
