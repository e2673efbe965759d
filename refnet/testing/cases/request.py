"""What a spec says about its inputs, what a user asks for, and the cases that come of the two."""

import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from refnet.testing.cases.limits import check_elements
from refnet.testing.cases.shapes import ROWS, Argument, length, parse_shapes, words
from refnet.testing.cases.values import fits_its_dtype, ordinary_values
from refnet.testing.sizes import Rule, Rules, Sizes

Options = Mapping[str, Any]  # the keywords of a layer's constructor

SMALL = [5, 7, 3, 6, 9, 10, 11]  # all different, so that no size can stand in for another
LARGEST = 2**17 + 1  # which is more than a vocabulary of 128,000 or so
MOST_ROWS = 8193  # of "...". The kind "many-rows" goes further.


class CaseInputs(NamedTuple):
    """The inputs of a case, in float64. `list_cases` draws whatever is left out at random."""

    kind: str
    sizes: Sizes
    inputs: tuple[Any, ...]
    rng: Generator  # for any further values of this case
    options: Mapping[str, Any] = {}  # for the constructor, unless the user has given them
    params: Mapping[str, Any] = {}
    dy: Any = None
    tags: tuple[str, ...] = ()  # other kinds that it belongs to


class Inputs(NamedTuple):
    """An operation's inputs. The generator needs only `shapes`, and the rest refines its cases."""

    shapes: str
    kinds: Sequence[str] = ()  # the patterns of hard values that suit the operation
    without: Sequence[str] = ()  # the kinds that other operations get, and this one does not

    # How far the sweep takes a size, if not to LARGEST. A size that no input has, such as the
    # number of output features, is declared here.
    largest: Mapping[str, int] = {}
    usual: Mapping[str, int] = {}  # a size's value while others are varied, if not a small one
    widths: Sequence[str] = ()  # the sizes that `max_width` limits, if not the inputs' last axes
    options: Mapping[str, str] = {}  # for a size that is also an option, the option's name
    # Any other rules for the sizes that follow from the request.
    rules: Callable[["CaseRequest"], Mapping[str, Rule | None]] = lambda request: {}
    # What the reference costs, where 1 is an element of a simple layer. By default it is the number
    # of elements in the inputs. Any cost above the budget may be given as infinite.
    work: Callable[[Sizes, float], float] | None = None
    # Numbers in the formula, such as a window's length, with the sizes that must exceed them.
    constants: Callable[["CaseRequest"], Iterable[tuple[int, Sequence[str]]]] = lambda request: ()

    # function(rng, sizes) gives the inputs that have a structure of their own, by their positions.
    generate: Callable[[Generator, Sizes], Mapping[int, np.ndarray]] = lambda rng, sizes: {}
    # Cases that only this operation needs.
    extra: Callable[["CaseRequest"], Iterable[CaseInputs]] = lambda request: ()
    # Every case goes through this, which may adapt it to the options, add inputs, or drop it.
    finish: Callable[["CaseRequest", CaseInputs], Iterable[CaseInputs]] = lambda _, case: [case]
    counters: Sequence[int] = ()  # the inputs that a candidate gets as Python's integers

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """There are none if `finish` makes all the inputs."""
        return parse_shapes(self.shapes) if self.shapes else ()


@dataclass(frozen=True)
class CaseRequest:
    """The arguments of `list_cases`."""

    layer: Any  # a name, or an Op
    inputs: Inputs
    defaults: Mapping[str, inspect.Parameter]  # of the layer's constructor
    options: Options
    dtype: np.dtype
    seed: int = 0
    skipped: Set[str] = frozenset()
    max_width: float = math.inf
    sizes: Mapping[str, Rule] = field(default_factory=dict)

    def option(self, name: str) -> Any:
        """The user's choice, or the layer's default; None for a size that the cases may pick."""
        default = self.defaults[name].default
        return self.options.get(name, None if default is inspect.Parameter.empty else default)

    def rng(self, *keys: Any) -> Generator:
        """A separate stream for each case, so that adding a case changes no other."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(keys).encode())])

    def wants(self, kind: str) -> bool:
        return kind not in self.skipped and kind not in self.inputs.without

    def check_fits(self, kind: str, *shape: int) -> None:
        """Call this before making an array whose shape depends on the user's options."""
        check_elements(self.layer, f'an array of its "{kind}" case', math.prod(shape))

    # Sizes

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.inputs.arguments

    @cached_property
    def names(self) -> list[str]:
        axes = [axis for a in self.arguments for axis in a.axes] + [a.bound for a in self.arguments]
        return list(dict.fromkeys([*words(axes), *self.inputs.largest]))

    @cached_property
    def widths(self) -> Sequence[str]:
        last_axes = (a.axes[-1] for a in self.arguments if a.axes and a.is_float)
        return self.inputs.widths or words(last_axes)

    @cached_property
    def rules(self) -> Rules:
        in_options = {
            size: math.prod(np.atleast_1d(value).tolist())
            for size, option in self.inputs.options.items()
            if (value := self.options.get(option)) is not None
        }
        return Rules(self.layer, self.names, in_options, self.inputs.rules(self), self.sizes)

    def largest(self, name: str) -> int:
        is_leading = name == ROWS and any(argument.any_rank for argument in self.arguments)
        most = self.inputs.largest.get(name, MOST_ROWS if is_leading else LARGEST)
        return int(min(most, self.max_width)) if name in self.widths else most

    def width(self, sizes: Sizes) -> int:
        """The length of a row, or of the longest sum."""
        if self.inputs.widths:
            return max(sizes[name] for name in self.widths)
        rows = (length(a.axes[-1], sizes) for a in self.arguments if a.axes and a.is_float)
        return max(rows, default=1)

    def small(self, turn: int = 0, most: int = max(SMALL)) -> Sizes:
        """A small value for each size. They rotate with `turn`, so each is by turns the larger."""
        period = min(max(len(self.names), 3), len(SMALL))
        usual = self.inputs.usual
        return {
            name: max(1, min(usual.get(name, SMALL[(i + turn) % period]), most, self.largest(name)))
            for i, name in enumerate(self.names)
        }

    def fit(self, wanted: Sizes, others: Sizes | None = None) -> Sizes | None:
        """The allowed sizes that are nearest to the wanted ones, with small values for the rest."""
        sizes = self.rules.nearest((others or self.small()) | wanted, keep=wanted)
        if sizes is None or self.width(sizes) > self.max_width:
            return None
        return sizes if all(fits_its_dtype(a, sizes) for a in self.arguments) else None

    def work(self, sizes: Sizes, budget: float = math.inf) -> float:
        if self.inputs.work:
            return self.inputs.work(sizes, budget)
        return sum(math.prod(argument.shape(sizes)) for argument in self.arguments)

    # Values

    def draw(self, kind: str, *wanted: Sizes, key: Any = None) -> Iterator[CaseInputs]:
        """A case of ordinary values for each of these sizes, or for the nearest that are allowed.

        Another `key` gives other values.
        """
        for sizes in distinct(map(self.fit, wanted)) if self.wants(kind) else ():
            for argument in self.arguments:
                self.check_fits(kind, *argument.shape(sizes))
            rng = self.rng(kind, sizes, key)
            yield CaseInputs(kind, sizes, ordinary_inputs(self.inputs, rng, sizes), rng)


def ordinary_inputs(inputs: Inputs, rng: Generator, sizes: Sizes) -> tuple[np.ndarray, ...]:
    own, arguments = inputs.generate(rng, sizes), inputs.arguments
    return tuple(
        own[i] if i in own else ordinary_values(a, rng, sizes) for i, a in enumerate(arguments)
    )


def distinct(sizes: Iterable[Sizes | None]) -> list[Sizes]:
    """Each once, and without the Nones. An operation of fixed shapes has the empty dict."""
    return list({tuple(one.values()): one for one in sizes if one is not None}.values())
