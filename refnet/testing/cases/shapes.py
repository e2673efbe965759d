"""An Op's `shapes`: a word or a number for each axis, and a comma between inputs."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from refnet.core.checks import Shape
from refnet.testing.sizes import Sizes

Axis = tuple[str | int, ...]  # the factors of its length, as in 2*half

_FACTOR = r"(?:[^\W\d]\w*|[1-9]\d*)"
_AXIS = re.compile(rf"{_FACTOR}(?:\*{_FACTOR})*")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_DOMAIN = re.compile(
    rf"(?P<positive>positive)|(?P<low>{_NUMBER}) to (?P<high>{_NUMBER})"
    rf"|index below (?P<bound>{_AXIS.pattern})|(?P<bool>bool)|"
)
_DOMAINS = '"positive", "0 to 1", "index below SIZE", "bool" or "constant"'


class Argument(NamedTuple):
    """One input: its axes, and the values that it may hold."""

    axes: tuple[Axis, ...]
    low: float = -math.inf
    high: float = math.inf
    is_positive: bool = False
    index_bound: Axis | None = None
    is_bool: bool = False
    is_constant: bool = False  # floats that get no gradient

    @property
    def is_float(self) -> bool:
        return self.index_bound is None and not self.is_bool

    @property
    def has_gradient(self) -> bool:
        return self.is_float and not self.is_constant

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(length(axis, sizes) for axis in self.axes)


def length(axis: Axis, sizes: Sizes) -> int:
    return math.prod(sizes[factor] if isinstance(factor, str) else factor for factor in axis)


def words(axes: Sequence[Axis]) -> list[str]:
    return list(dict.fromkeys(f for axis in axes for f in axis if isinstance(f, str)))


def parse_shapes(shapes: str) -> tuple[Argument, ...]:
    if not isinstance(shapes, str):
        raise TypeError(f'Op: shapes is {shapes!r}; expected a string, such as "rows n, n"')
    try:
        return tuple(map(_argument, re.sub(r"\s*\*\s*", "*", shapes).split(",")))
    except ValueError as error:
        raise ValueError(f"Op: shapes is {shapes!r}, in which {error}") from None


def _argument(text: str) -> Argument:
    axes, _, domain = (" ".join(part.split()) for part in text.partition(":"))
    if not axes:
        raise ValueError(
            'an input has no axes; expected words such as "rows n", or () for a scalar'
        )
    argument = Argument(() if axes == "()" else tuple(map(_axis, axes.split())))

    values = domain.removeprefix("constant").strip()
    match = _DOMAIN.fullmatch(values)
    if not match or (match["low"] and float(match["low"]) >= float(match["high"])):
        raise ValueError(f"{domain!r} follows a colon; expected {_DOMAINS}")
    return argument._replace(
        low=float(match["low"] or -math.inf),
        high=float(match["high"] or math.inf),
        is_positive=bool(match["positive"]),
        index_bound=_axis(match["bound"]) if match["bound"] else None,
        is_bool=bool(match["bool"]),
        is_constant=values != domain,
    )


def _axis(text: str) -> Axis:
    if not _AXIS.fullmatch(text):
        raise ValueError(
            f"{text!r} is no axis; expected a word, a number above 0, or a product such as 2*half"
        )
    return tuple(int(factor) if factor.isdecimal() else factor for factor in text.split("*"))


def check_inputs(shapes: str, arguments: Sequence[Argument], inputs: Sequence[Any]) -> None:
    """Raise ValueError unless the inputs have the ranks of `shapes`, and equal axes are equal."""
    fits = [x.ndim for x in inputs] == [len(argument.axes) for argument in arguments]
    lengths: dict[Axis, int] = {}
    for argument, x in zip(arguments, inputs, strict=False):
        for axis, n in zip(argument.axes, x.shape, strict=False):
            multiple = math.prod(factor for factor in axis if isinstance(factor, int))
            fits &= n % multiple == 0 and n == (
                lengths.setdefault(axis, n) if words([axis]) else multiple
            )
    if not fits:
        got = ", ".join(str(x.shape) for x in inputs)
        raise ValueError(f"Op: the inputs have the shapes {got}; expected {shapes!r}")
