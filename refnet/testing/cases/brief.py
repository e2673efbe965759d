"""What a family of cases is given, and what it gives back."""

import inspect
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from refnet.layers.registry import LAYERS
from refnet.testing.cases.rows import PATTERNS

FOR_EVERY_LAYER = ("random", "strided", "rank", "many-rows", "huge")
MAX_ELEMENTS = 2**20  # of one array, when the options fix a large width


class Draft(NamedTuple):
    """A case in float64. The parameters that it leaves out, and dy, are drawn at random."""

    kind: str
    width: int
    inputs: tuple[Any, ...]
    sizes: Mapping[str, Any] = {}  # for the constructor
    params: Mapping[str, Any] = {}
    dy: Any = None
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Brief:
    layer: str
    options: Mapping[str, Any]
    dtype: np.dtype
    seed: int

    def check_options(self) -> None:
        """Have the constructor judge them, with stand-ins for the sizes, before any is used."""
        cls = LAYERS[self.layer]
        parameters = inspect.signature(cls).parameters
        if not cls.__module__.startswith("refnet."):
            return  # the options of a user's layer are complete, and meet it in the first case
        if unknown := [name for name in self.options if name not in parameters]:
            expected = f"some of {', '.join(parameters)}" if parameters else "none"
            raise TypeError(f"{cls.__name__} has no option {unknown[0]!r}; expected {expected}")
        sizes = {name: 2 for name, p in parameters.items() if p.default is p.empty}
        variables = {"future_numeric": 1} if self.layer == "tft" else {}
        cls(**{**sizes, **variables, **self.options})

    def option(self, name: str) -> Any:
        """The user's choice, or the layer's default; None for a size that is ours to pick."""
        parameter = inspect.signature(LAYERS[self.layer]).parameters[name]
        default = None if parameter.default is parameter.empty else parameter.default
        return self.options.get(name, default)

    def rng(self, *keys: Any) -> Generator:
        """A stream for each case, so that adding one changes no other."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(keys).encode())])

    def rows(
        self, *kinds: str, width: int | None = None, widths: Sequence[int] | None = None
    ) -> Iterator[tuple[str, Generator, np.ndarray]]:
        """Each kind's rows, along the last axis: at one `width`, or those among `widths`."""
        for kind in (FOR_EVERY_LAYER[0], *kinds, *FOR_EVERY_LAYER[1:]):
            pattern = PATTERNS[kind]
            for example in pattern.examples:
                if width in (None, len(example)):
                    yield kind, self.rng(kind, example), np.array([example], np.float64)
            for n in pattern.widths if width is None else [width]:
                too_large = kind == "many-rows" and n > MAX_ELEMENTS // 2**16
                if not too_large and (width or widths is None or n in widths):
                    rng = self.rng(kind, n)
                    yield kind, rng, pattern.rows(rng, n, self.dtype.name).astype(np.float64)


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
