"""The `Inputs` of a user's formula. What a layer's spec states is found here by trial runs."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from refnet.testing.cases.request import LARGEST, CaseInputs, CaseRequest, Inputs, ordinary_inputs
from refnet.testing.cases.shapes import parse_shapes
from refnet.testing.numerics.passes import named_outputs
from refnet.testing.numerics.precision import largest
from refnet.testing.numerics.tensors import to_host
from refnet.testing.numerics.tracing.layer import TracedLayer
from refnet.testing.numerics.tracing.trace import CALL_WORK
from refnet.testing.sizes import Rule, Sizes

HARD_KINDS = (
    *("one-hot", "spike", "constant", "padding", "large-mean", "tiny", "overflow", "negative"),
    *("offset", "wide-range", "rising", "masked", "ties", "kink", "tails", "gates", "large-sum"),
    *("mixed-scales", "skewed"),
)
# A simple layer passes each element through about ten of NumPy's calls, which makes a unit of work.
CALLS_IN_A_LAYER = 10
MOST_ELEMENTS = 5e7  # through all the calls of one case. With their errors they take about 1 GB.
# A sum of many more terms may lose so much to rounding that its tolerance would allow anything.
LONGEST_SUM = 2 * LARGEST


def formula_inputs(
    op: TracedLayer, shapes: str, rules: Mapping[str, Rule], generate: Callable[..., Any] | None
) -> Inputs:
    inputs = Inputs(shapes, HARD_KINDS, rules=lambda request: rules, finish=_where_defined)
    if generate is not None:
        if not callable(generate):
            raise TypeError(f"Op: generate is {generate!r}; expected a function")
        inputs = inputs._replace(generate=partial(_generated, generate, shapes))
    work = partial(_work, op, inputs, {})
    return inputs._replace(work=work, constants=partial(_constants, op))


def _generated(
    generate: Callable[..., Any], shapes: str, rng: Generator, sizes: Sizes
) -> dict[int, np.ndarray]:
    """The inputs that the user's function makes, by their positions."""
    _, *parameters = inspect.signature(generate).parameters.values() or [None]
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters if p)
    wanted = {p.name for p in parameters if p}
    required = [
        p.name for p in parameters if p and p.default is p.empty and p.kind != p.VAR_KEYWORD
    ]
    if unknown := [name for name in required if name not in sizes]:
        raise TypeError(
            f"Op: generate takes {unknown[0]!r}; expected rng, and any of {', '.join(sizes)}"
        )
    made = generate(rng, **{name: n for name, n in sizes.items() if takes_all or name in wanted})
    made, arguments = made if isinstance(made, tuple | list) else [made], parse_shapes(shapes)
    got = [x if x is None else np.shape(x) for x in made]
    expected = [argument.shape(sizes) for argument in arguments]
    if len(got) != len(expected) or any(
        a not in (None, b) for a, b in zip(got, expected, strict=True)
    ):
        raise ValueError(
            f"Op: generate gave inputs of the shapes {got}; expected {expected}, or None"
        )
    return {
        i: np.array(to_host(x), np.float64 if arguments[i].is_float else arguments[i].dtype)
        for i, x in enumerate(made)
        if x is not None
    }


def _trial_inputs(inputs: Inputs, sizes: Sizes) -> list[np.ndarray]:
    arrays = ordinary_inputs(inputs, np.random.default_rng(0), sizes)
    return [x.astype(np.int64) if x.dtype.kind in "iu" else x for x in arrays]


def _work(
    op: TracedLayer,
    inputs: Inputs,
    known: dict[Any, tuple[float, float]],
    sizes: Sizes,
    budget: float,
) -> float:
    """`known` has the work at the sizes that have been tried, and the budget of that trial."""
    work, tried_with = known.get(key := tuple(sizes.items()), (math.inf, 0))
    if work < math.inf or budget <= tried_with:
        return work
    # Each input is also drawn, rounded, copied and compared.
    handling = 4 * sum(math.prod(argument.shape(sizes)) for argument in inputs.arguments)
    if handling <= min(CALLS_IN_A_LAYER * budget, MOST_ELEMENTS):
        cost = op.cost(
            _trial_inputs(inputs, sizes), min(CALLS_IN_A_LAYER * budget, 2 * MOST_ELEMENTS)
        )
        if cost.longest_sum <= LONGEST_SUM and cost.work + handling <= MOST_ELEMENTS:
            work = (handling + cost.work + CALL_WORK * cost.calls) / CALLS_IN_A_LAYER
    known[key] = work, budget
    return work


def _constants(op: TracedLayer, request: CaseRequest) -> Iterator[tuple[int, Sequence[str]]]:
    """The numbers that the formula holds positions against, and the sizes of those positions.

    It runs at two sets of sizes. A number that differs between them comes from the sizes.
    """
    small = request.fit({})
    larger = small and request.fit({name: n + 2 for name, n in small.items()})
    if not small or not larger:
        return
    first, second = (
        op.cost(_trial_inputs(request.inputs, sizes), MOST_ELEMENTS).constants
        for sizes in (small, larger)
    )
    found = set()
    for number, shape in first:
        for other in (other for n, other in second if n == number and len(other) == len(shape)):
            lengths = set(zip(shape, other, strict=True))
            names = [name for name in small if (small[name], larger[name]) in lengths]
            found.add((number, tuple(name for name in names if small[name] != larger[name])))
    yield from sorted((number, names) for number, names in found if names)


def _is_due_to_a_mask(op: Callable[..., Any], inputs: Sequence[np.ndarray], name: str) -> bool:
    """Whether this output is all NaN when the masks hide everything, and has none if they do not.

    A random mask may hide a whole row, whose softmax is then 0 / 0. That is no mistake in the Op.
    Some formulas hide where a mask is true, and others where it is false, so both are tried.
    """
    fills = ([np.ones_like(x), np.zeros_like(x)] if x.dtype == bool else [x] for x in inputs)
    nans = [np.isnan(named_outputs(op(*filled))[name]) for filled in product(*fills)]
    return any(is_nan.all() for is_nan in nans) and not all(is_nan.any() for is_nan in nans)


def _where_defined(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """If a hard case's result is no number of this dtype, the formula is not meant for it."""
    op = request.layer
    if case.kind == "random":
        for name, y in named_outputs(op(*case.inputs)).items():
            if np.isnan(y).any() and not _is_due_to_a_mask(op, case.inputs, name):
                raise ValueError(
                    f"Op: the reference's {name} holds NaN for random inputs. If an input must be "
                    'positive or lie in a range, say so in `shapes`, as in "rows n: positive"'
                )
    elif case.kind == "skewed":  # A row that is all masked may give NaN, and is then not judged.
        try:
            op(*case.inputs)
        except ValueError:
            return
    elif case.kind in HARD_KINDS:
        limit = largest(request.dtype) / 2
        if not all(
            np.all(np.abs(y * 1.0) < limit) for y in named_outputs(op(*case.inputs)).values()
        ):
            return
    yield case
