"""An Op's cases. Its sizes come from `shapes`, and their cost from trial runs of the reference."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.random import Generator

from refnet.core.layer import Layer
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.cases.rows import PATTERNS, ordinary
from refnet.testing.cases.shapes import Argument, length, words
from refnet.testing.cases.sweep import SMALL
from refnet.testing.numerics.passes import named_outputs
from refnet.testing.numerics.precision import is_float, largest
from refnet.testing.sizes import Rule, Size, Sizes, SizeSpec

HARD_KINDS = ["one-hot", "constant", "padding", "large-mean", "tiny", "overflow", "negative"]
HARD_KINDS += ["wide-range", "rising", "masked", "ties", "kink", "tails", "large-sum", "spike"]
HARD_WIDTHS = (3, 33, 257)
MAX_WORK = 6e6  # elements that pass through NumPy's calls, in one case
# A sum of more terms may lose so much to rounding that its tolerance would allow anything.
LONGEST_SUM = 2**17
# exp(300) overflows float32, which is the point, while the float64 reference can hold exp(600).
LARGEST_LOGIT = 300
SMALLEST_POSITIVE = 1e-4  # a normal number in every dtype

Arguments = Sequence[Argument]
# From the inputs: how many elements pass through the reference's NumPy calls, and its longest sum.
Cost = Callable[[list[np.ndarray]], tuple[float, int]]


def size_spec(arguments: Arguments, cost: Cost, rules: Mapping[str, Rule]) -> SizeSpec:
    bounds = [a.index_bound for a in arguments if a.index_bound]
    names = words([axis for a in arguments for axis in a.axes] + bounds)
    widths = _last_words(arguments)
    work = cache(partial(_work, arguments, cost))
    return SizeSpec(
        {name: Size(65_537, is_width=name in widths) for name in names},
        measure=lambda case: dict(case.options),
        work=lambda sizes: work(tuple(sizes.items())),
        max_work=MAX_WORK,
        implied_rules=lambda request: rules,
    )


def _last_words(arguments: Arguments) -> list[str]:
    return words([a.axes[-1] for a in arguments if a.axes and a.is_float])


def _work(arguments: Arguments, cost: Cost, named: tuple[tuple[str, int], ...]) -> float:
    sizes = dict(named)
    elements = sum(math.prod(a.shape(sizes)) for a in arguments)
    if elements > MAX_WORK / 4:
        return math.inf
    work, longest_sum = cost(_inputs(arguments, np.random.default_rng(0), sizes))
    return work + 4 * elements if longest_sum <= LONGEST_SUM else math.inf


def _inputs(arguments: Arguments, rng: Generator, sizes: Sizes) -> list[np.ndarray]:
    return [_ordinary(argument, rng, sizes) for argument in arguments]


def _ordinary(argument: Argument, rng: Generator, sizes: Sizes) -> np.ndarray:
    shape = argument.shape(sizes)
    if argument.is_bool:
        return np.asarray(rng.random(shape) < 0.7)
    if argument.index_bound:
        bound = length(argument.index_bound, sizes)
        indices = np.array(rng.integers(bound, size=shape))
        indices.flat[0], indices.flat[-1] = 0, bound - 1
        return indices
    if math.isfinite(argument.low):
        return np.asarray(
            argument.low + (argument.high - argument.low) * rng.uniform(0.02, 0.98, shape)
        )
    return _in_domain(argument, np.asarray(ordinary(rng, shape)))


def _in_domain(argument: Argument, x: np.ndarray) -> np.ndarray:
    if argument.is_positive:
        return np.asarray(
            np.where(np.isinf(x) | (x == 0), 1, np.maximum(np.abs(x), SMALLEST_POSITIVE))
        )
    return np.asarray(np.clip(x, argument.low, argument.high))


def _hard(kind: str, argument: Argument, rng: Generator, sizes: Sizes, dtype: str) -> np.ndarray:
    """The rows of a pattern, repeated to fill the input."""
    shape = argument.shape(sizes)
    rows = PATTERNS[kind].rows(rng, shape[-1] if shape else 1, dtype).astype(np.float64)
    if kind in ("overflow", "negative", "wide-range", "rising"):
        rows *= LARGEST_LOGIT / np.maximum(np.abs(rows).max(-1, keepdims=True), LARGEST_LOGIT)
    return _in_domain(argument, np.resize(rows, shape))


def op_cases(arguments: Arguments, request: CaseRequest) -> Iterator[CaseInputs]:
    op, spec = request.layer, request.size_spec
    assert spec is not None
    widths = _last_words(arguments)

    def case(kind: str, sizes: Sizes, inputs: list[np.ndarray]) -> CaseInputs:
        width = max((x.shape[-1] for x in inputs if x.ndim and is_float(x)), default=1)
        is_tall = any(n > 2**16 for x in inputs for n in x.shape[:-1])
        return CaseInputs(kind, width, tuple(inputs), sizes, tags=("many-rows",) * is_tall)

    small = {name: SMALL[(i + 1) % len(SMALL)] for i, name in enumerate(spec.sizes)}
    wanted = [small | dict.fromkeys(widths, int(min(n, request.max_width))) for n in HARD_WIDTHS]
    fitted = {tuple(s.values()): s for s in (request.fit(**sizes) for sizes in (small, *wanted))}
    for position, sizes in enumerate(filter(request.rules.allow, fitted.values())):
        request.check_fits("random", sum(math.prod(a.shape(sizes)) for a in arguments))
        if position and spec.work(sizes) > spec.max_work / 50:
            continue
        rng = request.rng("random", sizes)
        inputs = _inputs(arguments, rng, sizes)
        _check_defined(op, inputs)
        yield case("random", sizes, inputs)
        yield case("strided", sizes, inputs)
        if position or len(fitted) == 1:
            for kind, hard in _with_hard_values(arguments, request, sizes):
                yield case(kind, sizes, hard)
    for sizes in request.sweep():
        request.check_fits("sizes", sum(math.prod(a.shape(sizes)) for a in arguments))
        yield case("sizes", sizes, _inputs(arguments, request.rng("sizes", sizes), sizes))


def _with_hard_values(
    arguments: Arguments, request: CaseRequest, sizes: Sizes
) -> Iterator[tuple[str, list[Any]]]:
    """Each float input in turn is hard while the others are ordinary, and then all are."""
    op = request.layer
    floats = [i for i, argument in enumerate(arguments) if argument.has_gradient]
    groups = [[i] for i in floats] + [floats] * (len(floats) > 1)
    for kind in filter(request.wants, HARD_KINDS):
        for group in groups:
            rng = request.rng(kind, sizes, group)
            inputs = _inputs(arguments, rng, sizes)
            for i in group:
                inputs[i] = _hard(kind, arguments[i], rng, sizes, request.dtype.name)
            # If the result is not a number of this dtype, the formula is not meant for the input.
            limit = largest(request.dtype) / 2
            if all(np.all(np.abs(y * 1.0) < limit) for y in named_outputs(op(*inputs)).values()):
                yield kind, inputs


def _check_defined(op: Layer, inputs: list[np.ndarray]) -> None:
    for name, y in named_outputs(op(*inputs)).items():
        if np.isnan(y).any():
            raise ValueError(
                f"Op: the reference's {name} holds NaN for random inputs. If an input must be "
                'positive or lie in a range, say so in `shapes`, as in "rows n: positive"'
            )
