from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested
from refnet.layers.checks import Shape, complaint
from refnet.layers.initializers import Seed, generator
from refnet.layers.linear import Linear, LinearCache
from refnet.layers.registry import register
from refnet.layers.seeds import checked_seed, child_seed
from refnet.layers.tft import arguments
from refnet.layers.tft.arguments import Inputs
from refnet.layers.tft.fusion import Fusion, FusionCache
from refnet.layers.tft.inputs import InputGroup, NoInputs
from refnet.layers.tft.recurrence import Recurrence, RecurrenceCache
from refnet.layers.tft.static import Contexts, NoStatic, StaticEncoder


class TFTCache(NamedTuple):
    passed: int  # how many arguments
    static: Any  # these three are None for a group with no variables
    past: Any
    future: Any
    recurrence: RecurrenceCache
    fusion: FusionCache
    output: LinearCache


class Explanation(NamedTuple):
    """What a forecast drew on. Each adds up to 1 along its last axis; numeric variables lead."""

    static: np.ndarray | None  # (batch, variables)
    past: np.ndarray | None  # (batch, history, variables)
    future: np.ndarray | None  # (batch, horizon, variables)
    attention: np.ndarray  # (batch, horizon, history + horizon)


@register("tft")
class TemporalFusionTransformer(Layer):
    """A forecaster of several time steps at once, which can say what it drew on (Lim et al.).

        c    = static(static variables)                  contexts, which steer all that follows
        seen = past(past variables, c)                   a vector for each step of the history
        due  = future(variables known in advance, c)     and for each step to forecast
        y    = output(fusion(recurrence(seen, due, c), c))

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
                complaint(self, "the model", "has no past or future variable", expected)
            )
        if not any(future) and horizon is None:
            expected = "the number of steps to forecast, since there is no future variable"
            raise ValueError(complaint(self, "horizon", "is None", expected))

        rng, context_dim = generator(self, seed), width if any(static) else None
        self.static = StaticEncoder(*static, width, dropout, rng) if any(static) else NoStatic()
        self.past, self.future = (
            InputGroup(*group, width, context_dim, dropout, rng) if any(group) else NoInputs(width)
            for group in (past, future)
        )
        self.recurrence = Recurrence(width, dropout, rng)
        self.fusion = Fusion(width, heads, context_dim, dropout, rng)
        self.output = Linear(width, outputs, seed=rng)

    def forward(
        self, *inputs: Any, train: bool = False, seed: int | None = None, **named: Any
    ) -> tuple[Tensor, TFTCache]:
        x, history = arguments.take(self, arguments.bind(self, inputs, named))
        passed, seed = arguments.count_passed(inputs, named), checked_seed(self, seed)
        mode: list[Any] = [{"train": train, "seed": child_seed(seed, n)} for n in range(5)]

        c, static = self.static.forward(x.static_numeric, x.static_categorical, **mode[0])
        seen, past = self.past.forward(x.past_numeric, x.past_categorical, c.past, **mode[1])
        due, future = self.future.forward(
            x.future_numeric, x.future_categorical, c.future, **mode[2]
        )
        sequence, recurrence = self.recurrence.forward(seen, due, c.h0, c.c0, **mode[3])
        fused, fusion = self.fusion.forward(sequence, c.enrichment, history, **mode[4])
        y, output = self.output.forward(fused)
        return y, TFTCache(passed, static, past, future, recurrence, fusion, output)

    def backward(self, dy: Any, cache: TFTCache) -> Backward:
        """The inputs' gradients keep their places, up to that of the last one that was passed."""
        self._check_cache(cache, TFTCache)
        dy = self.take_gradient(dy, (*cache.output.x.shape[:2], self.outputs), cache.output.x.dtype)

        (dfused,), output = self.output.backward(dy, cache.output)
        (dsequence, denrichment), fusion = self.fusion.backward(dfused, cache.fusion)
        (dseen, ddue, dh0, dc0), recurrence = self.recurrence.backward(dsequence, cache.recurrence)
        (dfuture, _, dc_future), future = self.future.backward(ddue, cache.future)
        (dpast, _, dc_past), past = self.past.backward(dseen, cache.past)
        dc = Contexts(dc_past, dc_future, dh0, dc0, denrichment)
        (dstatic, _), static = self.static.backward(dc, cache.static)

        dinputs = Inputs(past_numeric=dpast, future_numeric=dfuture, static_numeric=dstatic)
        grads = nested(static=static, past=past, future=future)
        grads |= nested(recurrence=recurrence, fusion=fusion, output=output)
        return dinputs[: cache.passed], grads

    def explain(self, cache: TFTCache) -> Explanation:
        """The variables' importances and the attention weights of a forward pass, on the host."""
        self._check_cache(cache, TFTCache)
        groups = (cache.static.inputs if cache.static else None, cache.past, cache.future)
        static, past, future = (np.array(g.selection.weights) if g else None for g in groups)
        attention = self.fusion.attention.weights(cache.fusion.attention)
        return Explanation(static, past, future, np.asarray(attention))

    def output_shape(self, *shapes: Shape | None, **named: Shape | None) -> Shape:
        batch, _, horizon = arguments.sizes(self, arguments.bind(self, shapes, named))
        return batch, horizon, self.outputs

    def flops(self, *shapes: Shape | None, **named: Shape | None) -> int:
        batch, history, horizon = arguments.sizes(self, arguments.bind(self, shapes, named))
        past, future, both = ((batch, n, self.width) for n in (history, horizon, history + horizon))
        context = None if isinstance(self.static, NoStatic) else (batch, self.width)
        total = self.static.flops((batch, self.width))
        total += self.past.flops(past, context) + self.future.flops(future, context)
        total += self.recurrence.flops(past, future) + self.fusion.flops(both, context, future)
        return total + self.output.flops(future)
