"""The primitives' vector-Jacobian products: from the gradient g of a result y to an operand's.

They are written in NumPy, so on Tracked arrays each gradient comes with its own rounding error.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refnet.testing.numerics.tracing.chooser import Chooser
from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.duck_array import plain
from refnet.testing.numerics.tracking.rules import MARGIN

LN2, LN10 = math.log(2), math.log(10)


def _to_the_larger(g: Any, a: Any, b: Any) -> Any:
    return np.where(a > b, g, np.where(plain(a) == plain(b), g / 2, 0))


def _none(g: Any, *values: Any) -> None:
    return None


# By the ufunc's name, a function (g, y, *operands) for each operand. SciPy's ufuncs are here too.
ELEMENTWISE: dict[str, tuple[Callable[..., Any], ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "power": (lambda g, y, a, b: g * b * a ** (b - 1), lambda g, y, a, b: g * y * np.log(a)),
    "maximum": (
        lambda g, y, a, b: _to_the_larger(g, a, b),
        lambda g, y, a, b: _to_the_larger(g, b, a),
    ),
    "minimum": (
        lambda g, y, a, b: _to_the_larger(g, b, a),
        lambda g, y, a, b: _to_the_larger(g, a, b),
    ),
    "logaddexp": (lambda g, y, a, b: g * np.exp(a - y), lambda g, y, a, b: g * np.exp(b - y)),
    "hypot": (lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    "arctan2": (
        lambda g, y, a, b: g * b / (a * a + b * b),
        lambda g, y, a, b: -g * a / (a * a + b * b),
    ),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: -g * np.floor(a / b)),
    "copysign": (lambda g, y, a, b: g * np.sign(a) * np.sign(y), _none),
    "xlogy": (lambda g, y, a, b: g * np.log(b), lambda g, y, a, b: g * a / b),
    "rel_entr": (lambda g, y, a, b: g * (np.log(a / b) + 1), lambda g, y, a, b: -g * a / b),
    "entr": (lambda g, y, x: -g * (np.log(x) + 1),),
    "positive": (lambda g, y, x: g,),
    "negative": (lambda g, y, x: -g,),
    "absolute": (lambda g, y, x: np.where(x > 0, g, 0) - np.where(x < 0, g, 0),),
    "reciprocal": (lambda g, y, x: -g * y * y,),
    "square": (lambda g, y, x: 2 * g * x,),
    "sqrt": (lambda g, y, x: g / (2 * y),),
    "cbrt": (lambda g, y, x: g / (3 * y * y),),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * LN2,),
    "expm1": (lambda g, y, x: g * np.exp(x),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * LN2),),
    "log10": (lambda g, y, x: g / (x * LN10),),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sin": (lambda g, y, x: g * np.cos(x),),
    "cos": (lambda g, y, x: -g * np.sin(x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "sinh": (lambda g, y, x: g * np.cosh(x),),
    "cosh": (lambda g, y, x: g * np.sinh(x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "arcsin": (lambda g, y, x: g / np.sqrt(1 - x * x),),
    "arccos": (lambda g, y, x: -g / np.sqrt(1 - x * x),),
    "arctan": (lambda g, y, x: g / (1 + x * x),),
    "arcsinh": (lambda g, y, x: g / np.sqrt(x * x + 1),),
    "arctanh": (lambda g, y, x: g / (1 - x * x),),
    "erf": (lambda g, y, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "erfc": (lambda g, y, x: g * np.exp(-x * x) * (-2 / math.sqrt(math.pi)),),
    "ndtr": (lambda g, y, x: g * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),),
    "expit": (lambda g, y, x: g * y * (1 - y),),
    "logit": (lambda g, y, x: g / (x * (1 - x)),),
    "log_expit": (lambda g, y, x: g / (1 + np.exp(x)),),
    **dict.fromkeys(("sign", "floor", "ceil", "rint", "trunc"), (_none,)),
    **dict.fromkeys(("floor_divide", "heaviside"), (_none, _none)),
}
_SYNONYMS = {"fabs": "absolute", "fmax": "maximum", "fmin": "minimum", "float_power": "power"}
ELEMENTWISE |= {name: ELEMENTWISE[same] for name, same in _SYNONYMS.items()}


def of_elementwise(name: str, position: int, g: Any, y: Any, operands: list[Any]) -> Any:
    gradient = ELEMENTWISE[name][position](g, y, *operands)
    if gradient is None:
        return None
    # A branch that is not taken may have no slope. Any other 0 may have come from cancellation,
    # and keeps its rounding error.
    if (is_nan := np.isnan(plain(gradient))).any():
        gradient = np.where(is_nan & (plain(g) == 0), 0, gradient)
    return summed_to(np.shape(operands[position]), gradient)


def summed_to(shape: tuple[int, ...], g: Any) -> Any:
    """The gradient of broadcasting."""
    if g.shape == shape:
        return g
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if n != g.shape[axis])
    return np.reshape(np.sum(g, axes) if axes else g, shape)


def of_product(position: int, g: Any, a: Any, b: Any) -> Any:
    """A vector is taken as a row on the left, and as a column on the right."""
    shape = (a, b)[position].shape
    if b.ndim == 1:
        b, g = b[:, None], g[..., None]
    if a.ndim == 1:
        a, g = a[None], g[..., None, :]
    if position == 0:
        return summed_to(a.shape, g @ b.mT).reshape(shape)
    if b.ndim == 2:  # one long product, as a kernel takes it, and not one for each batch
        a, g = a.reshape(-1, a.shape[-1]), g.reshape(-1, g.shape[-1])
    return summed_to(b.shape, a.mT @ g).reshape(shape)


def of_extreme(g: Any, y: Any, x: Any, axes: tuple[int, ...], chooser: Chooser | None) -> Any:
    """Tied extremes share the gradient equally, unless a Chooser has them share it otherwise."""
    ties = plain(x) == plain(y)
    if not isinstance(x, Tracked):
        return g * (ties / ties.sum(axes, keepdims=True))
    near = ties | (np.abs(x.value - y.value) < MARGIN * (x.error + y.error))
    in_doubt = near & (near.sum(axes, keepdims=True) > 1)
    # A gradient that is only rounding error, as that of softmax's shift is, may go to any of them.
    is_free = np.abs(g.value) <= MARGIN * g.error
    if chooser:
        chooser.splits |= bool(np.any(in_doubt & ~is_free))
        ties, is_free = near, is_free | (not chooser.tie_break)
    if chooser and chooser.tie_break:  # the last takes it all, or the first
        places = np.arange(x.size).reshape(x.shape) * (1 if chooser.tie_break == 1 else -1)
        ties = places == np.max(places, axes, keepdims=True, where=near, initial=-x.size)
    weights = ties / ties.sum(axes, keepdims=True)
    return g * Tracked(x.tracker, weights, (in_doubt & is_free) / (MARGIN - 1))


def of_assigned(g: Any, shape: tuple[int, ...], places: np.ndarray | None) -> Any:
    """For values of this shape that were assigned to part of an array, from that part's gradient.

    `places` are the flat positions written, if one may be written twice. The last value stays.
    """
    if places is not None:
        stays = np.zeros(places.size, bool)
        stays[np.unique(places.ravel()[::-1], return_index=True)[1]] = True
        g = np.where(stays[::-1].reshape(places.shape), g, 0)
    return np.reshape(summed_to(shape[max(len(shape) - g.ndim, 0) :], g), shape)


def scattered(g: Any, sources: np.ndarray, into: Any, is_first: bool) -> None:
    """The gradient of moving elements: add each to the flat array `into`, where it came from."""
    g, sources = np.ravel(g), sources.ravel()
    if sources.min(initial=0) < 0:  # those are zeros that were filled in
        g, sources = g[sources >= 0], sources[sources >= 0]
    if 16 * sources.size < into.size:  # a few elements must not cost as much as all of them
        places, sources = np.unique(sources, return_inverse=True)
        part = into[places]
        _add_into(part, sources, g, is_first)
        into[places] = part
    else:
        _add_into(into, sources, g, is_first)


def _add_into(into: Any, sources: np.ndarray, g: Any, is_first: bool) -> None:
    if np.bincount(sources, minlength=1).max() > 1:
        np.add.at(into, sources, g)
    else:
        into[sources] = g if is_first else into[sources] + g
