from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import check_cache
from refnet.core.checks import Shape, error_message
from refnet.core.initializers import Seed, generator
from refnet.core.layer import Layer
from refnet.core.registry import register
from refnet.core.seeds import child_seed
from refnet.core.tape import Tape, TapeCache
from refnet.layers.linear import Linear
from refnet.models.tft import arguments
from refnet.models.tft.fusion import Fusion
from refnet.models.tft.inputs import InputGroup
from refnet.models.tft.recurrence import Recurrence
from refnet.models.tft.static import StaticEncoder


class Explanation(NamedTuple):
    """The weights in a forecast. Each sums to 1 on its last axis. Numeric variables come first."""

    static: np.ndarray | None  # (batch, variables)
    past: np.ndarray | None  # (batch, history, variables)
    future: np.ndarray | None  # (batch, horizon, variables)
    attention: np.ndarray  # (batch, horizon, history + horizon)


@register("tft")
class TemporalFusionTransformer(Layer):
    """A forecaster of several time steps at once, which can say what it used (Lim et al., 2021).

        c       = static(static variables)                  contexts, which steer all that follows
        history = past(past variables, c)                   a vector for each step of the history
        horizon = future(variables known in advance, c)     and for each step to forecast
        y       = output(fusion(recurrence(history, horizon, c), c))

    The constructor takes the number of numeric variables in each group, and the number of classes
    of each categorical one. `forward` takes their values, in this order or by these names:

        past_numeric, past_categorical        (batch, history, variables)
        future_numeric, future_categorical    (batch, horizon, variables)
        static_numeric, static_categorical    (batch, variables)

    Leave out, or pass None for, those that the model does not have. It needs past or future
    variables, and without future ones a `horizon`. y: (batch, horizon, outputs).
    """

    def __init__(
        self,
        width: int,
        *,
        past_numeric: int = 0,
        past_categorical: Iterable[int] = (),
        future_numeric: int = 0,
        future_categorical: Iterable[int] = (),
        static_numeric: int = 0,
        static_categorical: Iterable[int] = (),
        horizon: int | None = None,
        outputs: int = 3,
        heads: int = 1,
        dropout: float = 0.1,
        seed: Seed = None,
    ) -> None:
        self.width = checks.integer(self, "width", width, least=2)
        self.past_numeric = checks.integer(self, "past_numeric", past_numeric, least=0)
        self.past_categorical = checks.counts(self, "past_categorical", past_categorical)
        self.future_numeric = checks.integer(self, "future_numeric", future_numeric, least=0)
        self.future_categorical = checks.counts(self, "future_categorical", future_categorical)
        self.static_numeric = checks.integer(self, "static_numeric", static_numeric, least=0)
        self.static_categorical = checks.counts(self, "static_categorical", static_categorical)
        self.horizon = None if horizon is None else checks.integer(self, "horizon", horizon, 1)
        self.outputs = checks.integer(self, "outputs", outputs, least=1)
        self.heads = checks.integer(self, "heads", heads, least=1)
        self.dropout = checks.fraction(self, "dropout", dropout)

        past = (self.past_numeric, self.past_categorical)
        future = (self.future_numeric, self.future_categorical)
        static = (self.static_numeric, self.static_categorical)
        if not any(past + future):
            expected = "at least one, such as past_numeric=1"
            raise ValueError(
                error_message(self, "the model", "has no past or future variable", expected)
            )
        if not any(future) and horizon is None:
            expected = "the number of steps to forecast, since there is no future variable"
            raise ValueError(error_message(self, "horizon", "is None", expected))

        rng, context_dim = generator(self, seed), width if any(static) else None
        self.static = StaticEncoder(*static, width, dropout, rng) if any(static) else None
        self.past, self.future = (
            InputGroup(*group, width, context_dim, dropout, rng) if any(group) else None
            for group in (past, future)
        )
        self.recurrence = Recurrence(width, dropout, rng)
        self.fusion = Fusion(width, heads, context_dim, dropout, rng)
        self.output = Linear(width, outputs, seed=rng)

    def forward(
        self, *inputs: Any, train: bool = False, seed: int | None = None, **named: Any
    ) -> tuple[Tensor, TapeCache]:
        given, (batch, history, horizon) = arguments.take(self, arguments.bind(self, inputs, named))
        tape = Tape(self, train, seed)
        x = arguments.record(tape, given, arguments.count_passed(inputs, named))
        seeds = [child_seed(seed, position) for position in range(5)]

        selection = h0 = c0 = enrichment = None
        if self.static:
            contexts = self.static(x.static_numeric, x.static_categorical, seed=seeds[0])
            selection, h0, c0, enrichment = contexts
        if self.past:
            past = self.past(x.past_numeric, x.past_categorical, selection, seed=seeds[1])
        else:
            past = tape.constant(self._zeros(batch, history))
        if self.future:
            future = self.future(x.future_numeric, x.future_categorical, selection, seed=seeds[2])
        else:
            future = tape.constant(self._zeros(batch, horizon))
        sequence = self.recurrence(past, future, h0, c0, seed=seeds[3])
        return tape.finish(self.output(self.fusion(sequence, enrichment, history, seed=seeds[4])))

    def _zeros(self, batch: int, steps: int) -> Tensor:
        """The vectors of a group that has no variables."""
        return self.backend.zeros((batch, steps, self.width), np.dtype(self.dtype))

    def explain(self, cache: TapeCache) -> Explanation:
        """The variables' importances and the attention weights of a forward pass, on the host."""
        check_cache(self, cache, TapeCache)
        return Explanation(
            static=np.array(cache.static.inputs.selection.weights) if self.static else None,
            past=np.array(cache.past.selection.weights) if self.past else None,
            future=np.array(cache.future.selection.weights) if self.future else None,
            attention=np.array(self.fusion.attention.weights(cache.fusion.attention)),
        )

    def output_shape(self, *shapes: Shape | None, **named: Shape | None) -> Shape:
        batch, _, horizon = arguments.sizes(self, arguments.bind(self, shapes, named))
        return batch, horizon, self.outputs

    def flops(self, *shapes: Shape | None, **named: Shape | None) -> int:
        batch, history, horizon = arguments.sizes(self, arguments.bind(self, shapes, named))
        past, future, both = ((batch, n, self.width) for n in (history, horizon, history + horizon))
        context = (batch, self.width) if self.static else None
        total = self.static.flops((batch, self.width)) if self.static else 0
        total += self.past.flops(past, context) if self.past else 0
        total += self.future.flops(future, context) if self.future else 0
        total += self.recurrence.flops(past, future) + self.fusion.flops(both, context, future)
        return total + self.output.flops(future)
