"""What a spec's `cases` function is given, and what it yields."""

import inspect
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from refnet.core.layer import Layer
from refnet.testing.cases.limits import check_elements
from refnet.testing.cases.rows import MOST_ROWS, PATTERNS, ordinary
from refnet.testing.cases.sweep import sweep
from refnet.testing.sizes import COMPOSITE_ROWS_AND_WIDTH, Rule, Rules, Sizes, SizeSpec

LAST_KINDS = ("strided", "rank", "many-rows", "huge")  # every layer gets these, after its own
MAX_WIDTH_OF_MANY_ROWS = 16  # when the options fix a larger width, that kind is left out

Rows = tuple[str, Generator, np.ndarray]  # a kind, a generator for any other inputs, and the rows


class CaseInputs(NamedTuple):
    """The inputs of a case, in float64. `list_cases` draws whatever is left out at random."""

    kind: str
    width: int
    inputs: tuple[Any, ...]
    options: Mapping[str, Any] = {}  # for the constructor, unless the user has given them
    params: Mapping[str, Any] = {}
    dy: Any = None
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class CaseRequest:
    """The arguments of `list_cases`."""

    layer: Any  # a name in the registry, or an Op
    layer_class: type[Layer]
    options: Mapping[str, Any]  # for the constructor
    dtype: np.dtype
    seed: int
    skipped: Set[str] = frozenset()
    max_width: float = math.inf
    size_spec: SizeSpec | None = None
    sizes: Mapping[str, Rule] = field(default_factory=dict)

    def option(self, name: str) -> Any:
        """The user's choice, or the layer's default; None for a size that the cases may pick."""
        parameter = inspect.signature(self.layer_class).parameters[name]
        default = None if parameter.default is parameter.empty else parameter.default
        return self.options.get(name, default)

    def rng(self, *keys: Any) -> Generator:
        """A separate stream for each case, so that adding a case changes no other."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(keys).encode())])

    def wants(self, kind: str, width: int = 0) -> bool:
        return kind not in self.skipped and width <= self.max_width

    def check_fits(self, kind: str, *shape: int) -> None:
        """Call this before making an array whose shape depends on the user's options."""
        check_elements(self.layer, f'an array of its "{kind}" case', math.prod(shape))

    # Sizes

    @cached_property
    def rules(self) -> Rules:
        if self.size_spec is None:
            return Rules(self.layer, (), self.sizes)
        implied = self.size_spec.implied_rules(self)
        return Rules(self.layer, self.size_spec.sizes, implied, self.sizes)

    def fit(self, **wanted: int) -> Sizes:
        """The nearest sizes that the user allows. If there are none, the case is dropped later."""
        return self.rules.nearest(wanted, keep=list(wanted)[:1]) or wanted

    def sizes_in_options(self) -> Mapping[str, Rule | None]:
        """For `implied_rules`, where some of the sizes are options of the constructor."""
        names = self.size_spec.sizes if self.size_spec else ()
        return {name: self.options.get(name) for name in names}

    def sweep(self) -> Iterator[Sizes]:
        """The sizes of the cases of the kind "sizes"."""
        if self.size_spec is not None and self.wants("sizes"):
            yield from sweep(self.size_spec, self.rules, self.max_width)

    # Rows

    def rows(
        self,
        *kinds: str,
        width: int | None = None,
        widths: Sequence[int] | None = None,
        size: str = "width",
    ) -> Iterator[Rows]:
        """The rows of these kinds and of those that every layer gets, along the last axis.

        They have the one `width` if it is given, and else each width of their pattern that is
        among `widths`. `size` is the layer's name for that width. If its sizes are just rows and
        width, the sweep is included.
        """
        for kind in ("random", *kinds, *LAST_KINDS):
            yield from self._rows_of_kind(kind, size, width, widths)
        if self.size_spec is not None and size == "width":
            fixed = self if width is None else self._with_width(width)
            for sizes in fixed.sweep():
                rng = self.rng("sizes", sizes)
                yield "sizes", rng, ordinary(rng, (sizes["rows"], sizes["width"]))

    def _with_width(self, width: int) -> "CaseRequest":
        assert self.size_spec is not None
        size_spec = self.size_spec._replace(implied_rules=lambda request: {"width": width})
        return replace(self, size_spec=size_spec)

    def _rows_of_kind(
        self, kind: str, size: str, width: int | None, widths: Sequence[int] | None
    ) -> Iterator[Rows]:
        pattern = PATTERNS[kind]
        # A composite skips the examples: each is one short row, and for that its gradients are
        # nearly all rounding error.
        for example in pattern.examples if self.size_spec is not COMPOSITE_ROWS_AND_WIDTH else ():
            if width in (None, len(example)) and self.wants(kind, len(example)):
                x = np.array([example], np.float64)
                yield from self._counted(kind, self.rng(kind, example), x, size)
        own_widths = [n for n in pattern.widths if widths is None or n in widths]
        allowed = dict.fromkeys(self.fit(**{size: n})[size] for n in own_widths)
        for n in allowed if width is None else [width]:
            if self.wants(kind, n) and (kind != "many-rows" or n <= MAX_WIDTH_OF_MANY_ROWS):
                self.check_fits(kind, MOST_ROWS, n)
                rng = self.rng(kind, n)
                x = pattern.rows(rng, n, self.dtype.name).astype(np.float64)
                yield from self._counted(kind, rng, x, size)

    def _counted(self, kind: str, rng: Generator, x: np.ndarray, size: str) -> Iterator[Rows]:
        """The rows, repeated or divided among several cases if their number is not allowed."""
        rows, n = x.size // x.shape[-1], x.shape[-1]
        count = self.fit(**{size: n}, rows=rows)["rows"]
        if kind == "huge" and "rows" in self.rules.restricted:
            return
        if count == rows:
            yield kind, rng, x
        elif kind != "many-rows" or count > 2**16:
            self.check_fits(kind, count, n)
            for start in range(0, min(rows, MOST_ROWS), count):
                part = np.resize(x.reshape(rows, n)[start:], (count, n))
                yield kind, rng, part[None] if kind == "rank" else part


def along(x: np.ndarray, axis: int) -> np.ndarray:
    """The rows moved from the last axis to `axis`, with as many more axes as that takes."""
    missing = max(axis + 1, -axis) - x.ndim
    return np.moveaxis(x.reshape((1,) * missing + x.shape), -1, axis)


def from_axis(x: np.ndarray, axis: int) -> np.ndarray:
    """The rows reshaped so that the axes from `axis` on hold one row between them."""
    *lead, n = x.shape
    if axis < 0:
        return x.reshape(*lead, *[1] * (-axis - 1), n)
    if axis == 0:
        return x.reshape(-1, n)[-1]
    return x.reshape(-1, *[1] * (axis + x.ndim - 3), n)
