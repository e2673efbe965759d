"""The language of `shapes`: the axes of each input and, after a colon, the values that it holds."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from refnet._util.dtypes import FLOAT_TYPES, dtype_named
from refnet.core.checks import Shape
from refnet.testing.numerics.precision import FLOAT8_TYPES
from refnet.testing.sizes import Sizes

# An axis's length is a sum of products, as in 2*half+1. Each factor is a size's name or a number.
Axis = tuple[tuple[str | int, ...], ...]

ROWS = "rows"  # the size that "..." stands for: the product of all the leading axes
INTEGER_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
DTYPES = (*FLOAT_TYPES, *FLOAT8_TYPES, *INTEGER_TYPES, "bool")

_FACTOR = r"(?:[^\W\d]\w*|[1-9]\d*)"
_AXIS = rf"{_FACTOR}(?:[*+]{_FACTOR})*"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_DOMAIN = re.compile(
    rf"|(?P<word>positive|permutation)|(?P<low>{_NUMBER}) to (?P<high>{_NUMBER})"
    rf"|(?P<bounded>index below|offsets to) (?P<bound>{_AXIS})"
)
_EXPECTED = (
    '"positive", "0 to 1", "index below SIZE", "offsets to SIZE" or "permutation", and any of '
    '"constant", "sorted" and a dtype'
)


class Argument(NamedTuple):
    """One input: its axes, and the values that it may hold."""

    axes: tuple[Axis, ...]
    any_rank: bool = False  # whether the first axis was given as "...", and may be several
    dtype: np.dtype | None = None  # None for floats of the check's own dtype
    domain: str = ""  # "positive", "permutation", "index below" or "offsets to"
    bound: Axis = ()  # the SIZE of the last two domains
    low: float = -math.inf
    high: float = math.inf
    is_sorted: bool = False  # along the last axis
    is_constant: bool = False  # floats that get no gradient

    @property
    def is_float(self) -> bool:
        return self.dtype is None or self.dtype.kind not in "biu"

    @property
    def has_gradient(self) -> bool:
        in_8_bits = self.dtype is not None and self.dtype.itemsize == 1
        return self.is_float and not (self.is_constant or in_8_bits)

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(length(axis, sizes) for axis in self.axes)


def length(axis: Axis, sizes: Sizes) -> int:
    return sum(math.prod(sizes[f] if isinstance(f, str) else f for f in term) for term in axis)


def words(axes: Iterable[Axis]) -> list[str]:
    factors = (factor for axis in axes for term in axis for factor in term)
    return list(dict.fromkeys(factor for factor in factors if isinstance(factor, str)))


@cache
def parse_shapes(shapes: str) -> tuple[Argument, ...]:
    try:
        joined = re.sub(r"\s*([*+])\s*(?=\w)(?![\d.e]+ to )", r"\1", shapes)
        return tuple(map(_argument, joined.split(",")))
    except ValueError as error:
        raise ValueError(f"Op: shapes is {shapes!r}, in which {error}") from None


def _argument(text: str) -> Argument:
    axes, _, values = (part.split() for part in text.partition(":"))
    if not axes:
        raise ValueError(
            'an input has no axes; expected words such as "rows n", or () for a scalar'
        )
    any_rank = axes[0] == "..."
    axes = [ROWS, *axes[1:]] if any_rank else axes
    dtypes = [word for word in values if word in DTYPES]
    domain = _DOMAIN.fullmatch(
        " ".join(word for word in values if word not in (*DTYPES, "constant", "sorted"))
    )
    if domain and len(dtypes) < 2:
        word = domain["word"] or domain["bounded"] or ""
        dtypes += ["int64"] * (word not in ("", "positive"))
        argument = Argument(
            axes=() if axes == ["()"] else tuple(map(_axis, axes)),
            any_rank=any_rank,
            dtype=dtype_named(dtypes[0]) if dtypes else None,
            domain=word,
            bound=_axis(domain["bound"]) if domain["bound"] else (),
            low=float(domain["low"] or -math.inf),
            high=float(domain["high"] or math.inf),
            is_sorted="sorted" in values,
            is_constant="constant" in values,
        )
        if _is_possible(argument):
            return argument
    raise ValueError(f"{' '.join(values)!r} follows a colon; expected {_EXPECTED} that suits it")


def _is_possible(argument: Argument) -> bool:
    """An order needs an axis, indices must be integers, and a range must suit its dtype."""
    kind, low, high = (argument.dtype or np.dtype(float)).kind, argument.low, argument.high
    if not argument.axes and (
        argument.is_sorted or argument.domain in ("permutation", "offsets to")
    ):
        return False
    if kind not in "iu":
        is_index, is_limited = (
            argument.domain not in ("", "positive"),
            argument.domain or low > -math.inf,
        )
        return low < high and not is_index and not (kind == "b" and is_limited)
    limits = np.iinfo(str(argument.dtype))
    return low == -math.inf or limits.min <= math.ceil(low) < math.floor(high) <= limits.max


def _axis(text: str) -> Axis:
    if not re.fullmatch(_AXIS, text):
        raise ValueError(
            f"{text!r} is no axis; expected a word, a number above 0, a sum or product such as "
            "2*half, or ... before the others"
        )
    terms = (term.split("*") for term in text.split("+"))
    return tuple(tuple(int(f) if f.isdecimal() else f for f in term) for term in terms)


def check_inputs(shapes: str, inputs: Sequence[Any]) -> None:
    """Raise ValueError unless the inputs have the ranks of `shapes`, and equal axes are equal."""
    arguments, lengths = parse_shapes(shapes), dict[Axis, int]()
    fits = len(inputs) == len(arguments)
    for argument, x in zip(arguments, inputs, strict=False):
        shape = x.shape
        if argument.any_rank:
            leading = max(x.ndim - len(argument.axes) + 1, 0)
            shape = (math.prod(shape[:leading]), *shape[leading:])
        fits &= len(shape) == len(argument.axes)
        for axis, n in zip(argument.axes, shape, strict=False):
            multiple = math.gcd(*(math.prod(f for f in t if isinstance(f, int)) for t in axis))
            expected = lengths.setdefault(axis, n) if words([axis]) else length(axis, {})
            fits &= n == expected and n % multiple == 0
    if not fits:
        got = ", ".join(str(x.shape) for x in inputs)
        raise ValueError(f"Op: the inputs have the shapes {got}; expected {shapes!r}")
