from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Grads, Layer, nested
from refnet.layers.checks import Shape, complaint
from refnet.layers.initializers import Seed, generator
from refnet.layers.intake import as_numbers, check_labels
from refnet.layers.linear import Linear, LinearCache
from refnet.layers.registry import register
from refnet.layers.seeds import checked_seed, child_seed
from refnet.layers.tft.fusion import Fusion, FusionCache
from refnet.layers.tft.inputs import InputGroup, InputGroupCache
from refnet.layers.tft.recurrence import Recurrence, RecurrenceCache
from refnet.layers.tft.static import Contexts, StaticEncoder, StaticEncoderCache


class Inputs(NamedTuple):
    """The arguments of a forward pass, or their shapes, or their gradients."""

    past_numeric: Any = None
    past_categorical: Any = None
    future_numeric: Any = None
    future_categorical: Any = None
    static_numeric: Any = None
    static_categorical: Any = None


class TFTCache(NamedTuple):
    arguments: int  # how many were passed
    static: StaticEncoderCache | None
    past: InputGroupCache | None
    future: InputGroupCache | None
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

        contexts = static(static variables)
        sequence = recurrence(past(past variables), future(variables known in advance))
        y        = output(fusion(sequence))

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
        self.static = StaticEncoder(*static, width, dropout, rng) if any(static) else None
        self.past = InputGroup(*past, width, context_dim, dropout, rng) if any(past) else None
        self.future = InputGroup(*future, width, context_dim, dropout, rng) if any(future) else None
        self.recurrence = Recurrence(width, dropout, rng)
        self.fusion = Fusion(width, heads, context_dim, dropout, rng)
        self.output = Linear(width, outputs, seed=rng)

    def forward(
        self, *inputs: Any, train: bool = False, seed: int | None = None, **named: Any
    ) -> tuple[Tensor, TFTCache]:
        x, seed = self._take(self._bind(inputs, named)), checked_seed(self, seed)
        batch, history, horizon = self._sizes(Inputs(*checks.shapes_of(*x)))
        modes: list[Any] = [{"train": train, "seed": child_seed(seed, n)} for n in range(5)]

        contexts, static = Contexts(), None
        if self.static:
            contexts, static = self.static.forward(
                x.static_numeric, x.static_categorical, **modes[0]
            )
        past_vectors, past = self._select(
            self.past, x.past_numeric, x.past_categorical, contexts, (batch, history), modes[1]
        )
        future_vectors, future = self._select(
            self.future,
            x.future_numeric,
            x.future_categorical,
            contexts,
            (batch, horizon),
            modes[2],
        )
        sequence, recurrence = self.recurrence.forward(
            past_vectors, future_vectors, contexts.h0, contexts.c0, **modes[3]
        )
        fused, fusion = self.fusion.forward(sequence, contexts.enrichment, history, **modes[4])
        y, output = self.output.forward(fused)

        arguments = max([len(inputs), *(1 + Inputs._fields.index(name) for name in named)])
        return y, TFTCache(arguments, static, past, future, recurrence, fusion, output)

    def backward(self, dy: Any, cache: TFTCache) -> Backward:
        """The inputs' gradients keep their places, up to that of the last one that was passed."""
        self._check_cache(cache, TFTCache)
        fused = cache.output.x
        dy = self.take_gradient(dy, (*fused.shape[:2], self.outputs), fused.dtype)

        (dfused,), output = self.output.backward(dy, cache.output)
        (dsequence, denrichment), fusion = self.fusion.backward(dfused, cache.fusion)
        (dpast, dfuture, dh0, dc0), recurrence = self.recurrence.backward(
            dsequence, cache.recurrence
        )
        (dfuture, _, via_future), future = _unselect(self.future, dfuture, cache.future)
        (dpast, _, via_past), past = _unselect(self.past, dpast, cache.past)
        dstatic = None
        static: Grads = {}
        if self.static and cache.static:
            routes = [route for route in (via_past, via_future) if route is not None]
            dcontexts = Contexts(reduce(self.backend.add, routes), dh0, dc0, denrichment)
            (dstatic, _), static = self.static.backward(dcontexts, cache.static)

        dinputs = Inputs(past_numeric=dpast, future_numeric=dfuture, static_numeric=dstatic)
        return dinputs[: cache.arguments], nested(
            static=static,
            past=past,
            future=future,
            recurrence=recurrence,
            fusion=fusion,
            output=output,
        )

    def _select(
        self,
        group: InputGroup | None,
        numbers: Tensor,
        codes: Any,
        contexts: Contexts,
        sizes: Shape,
        mode: dict[str, Any],
    ) -> tuple[Tensor, InputGroupCache | None]:
        """One vector for each time step. With no variables to select from, it is 0."""
        if group is None:
            return self.backend.zeros(
                (*sizes, self.width), self.output.params["weight"].dtype
            ), None
        return group.forward(numbers, codes, contexts.selection, **mode)

    def explain(self, cache: TFTCache) -> Explanation:
        """The variables' importances and the attention weights of a forward pass, on the host."""
        self._check_cache(cache, TFTCache)
        groups = (cache.static.inputs if cache.static else None, cache.past, cache.future)
        static, past, future = (np.array(g.selection.weights) if g else None for g in groups)
        attention = self.fusion.attention.weights(cache.fusion.attention)
        return Explanation(static, past, future, np.asarray(attention))

    def output_shape(self, *shapes: Shape | None, **named: Shape | None) -> Shape:
        batch, _, horizon = self._sizes(self._bind(shapes, named))
        return batch, horizon, self.outputs

    def flops(self, *shapes: Shape | None, **named: Shape | None) -> int:
        batch, history, horizon = self._sizes(self._bind(shapes, named))
        past, future, both = ((batch, n, self.width) for n in (history, horizon, history + horizon))
        context = (batch, self.width) if self.static else None
        total = self.static.flops((batch, self.width)) if self.static else 0
        total += self.past.flops(past, context) if self.past else 0
        total += self.future.flops(future, context) if self.future else 0
        total += self.recurrence.flops(past, future) + self.fusion.flops(both, context, future)
        return total + self.output.flops(future)

    # Checking the inputs

    def _bind(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> Inputs:
        try:
            return Inputs(*inputs, **named)
        except TypeError:
            came = f"are {len(inputs)} by position and {list(named)} by name"
            expected = f"each of {', '.join(Inputs._fields)} at most once"
            raise TypeError(complaint(self, "the inputs", came, expected)) from None

    def _take(self, given: Inputs) -> Inputs:
        """Numbers on the back end, and codes on the host, where each has its own range to check."""
        x = {
            name: as_numbers(self, name, value, self.backend)
            for name, value in given._asdict().items()
            if value is not None
        }
        self._sizes(Inputs(**{name: array.shape for name, array in x.items()}))
        for name in x:
            if name.endswith("numeric"):
                x[name] = self.take_input(getattr(given, name), name)
            else:
                x[name] = check_labels(self, name, x[name], getattr(self, name))
        return Inputs(**x)

    def _sizes(self, shapes: Inputs) -> tuple[int, int, int]:
        """The batch, history and horizon. The first input to have each settles it for the rest."""
        sizes = {} if self.horizon is None else {"horizon": self.horizon}
        for name, shape in shapes._asdict().items():
            option = getattr(self, name)
            if shape is None and option:
                expected = f"an array, since the model has {name}={option}"
                raise ValueError(complaint(self, name, "is missing", expected))
            if shape is not None and not option:
                expected = f"None, since the model has {name}={option}"
                raise ValueError(complaint(self, name, "was given", expected))
            if shape is not None:
                axes = _AXES[name.partition("_")[0]]
                variables = len(option) if isinstance(option, tuple) else option
                known = [sizes.get(axis, axis) for axis in axes]
                shape = checks.matching(self, name, shape, *known, variables)
                sizes |= zip(axes, shape[:-1], strict=True)
        return sizes["batch"], sizes.get("history", 0), sizes["horizon"]


_AXES = {"past": ("batch", "history"), "future": ("batch", "horizon"), "static": ("batch",)}


def _unselect(group: InputGroup | None, dy: Tensor, cache: InputGroupCache | None) -> Backward:
    return group.backward(dy, cache) if group and cache else ((None, None, None), {})
