"""Where `refnet.cpu` takes more care than a correct implementation must, these run in its place.

The small errors of its own formulas would hold everyone to that care. Those that are registered are
chosen by the type of their argument (`functools.singledispatch`), and the others by the tracking
back end.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refnet.cpu.attention import _grouped, attention_backward, attention_forward
from refnet.cpu.chunked_attention import chunked_attention_forward
from refnet.cpu.log_softmax import log_sum_exp
from refnet.cpu.moments import safe_scale
from refnet.cpu.primitives import row_sum
from refnet.cpu.rotary import cos_and_sin
from refnet.testing.numerics.precision import unit_roundoff
from refnet.testing.numerics.tracking.array import Tracked, stored
from refnet.testing.numerics.tracking.duck_array import plain
from refnet.testing.numerics.tracking.rules import MARGIN, NOTABLE_DRIFT, exact_if_not_finite


@row_sum.register(Tracked)
def _sum_in_any_order(x: Any) -> Any:  # type: ignore[misc]
    return x.sum(axis=1, keepdims=True)


@safe_scale.register(Tracked)
def _exact_scale(mean_square: Any) -> Any:  # type: ignore[misc]
    """The reference is in float64, whose range sets the scale. A plain 1 is charged no rounding."""
    scale = safe_scale(mean_square.value)
    return 1.0 if np.all(scale == 1) else scale


@log_sum_exp.register(Tracked)
def _plain_logarithm(shifted: Any) -> Any:  # type: ignore[misc]
    """The accurate value, with the error of the textbook's log(sum(exp(shifted)))."""
    if shifted.tracker.accurate_logs:
        return log_sum_exp.dispatch(np.ndarray)(shifted)
    textbook: Any = np.log(row_sum(np.exp(shifted)))
    return Tracked(shifted.tracker, log_sum_exp(shifted.value), textbook.error)


@cos_and_sin.register(Tracked)
def _of_rounded_angles(x: Any, positions: Any, frequencies: Any) -> Any:  # type: ignore[misc]
    """Others take position * base ** exponent in float32, whatever the rest is computed in.

    The power multiplies the relative error of its exponent by the logarithm of its result.
    """
    relative = unit_roundoff(x.tracker.precision.accumulator) * (2 - np.log(frequencies))
    exact = positions[:, None, :, None] * frequencies
    angles: Any = Tracked(x.tracker, exact, relative * exact)
    return np.cos(angles), np.sin(angles)


def starting_from_the_bias(
    forward: Callable[..., Any], x: Any, weight: Any, bias: Any, *options: Any
) -> Any:
    """A kernel may set its accumulator to the bias and add the products to that, as a GEMM may.

    Each product that is not 0 then rounds the bias once more, and small ones can all round alike.
    A tensor core loses as much again for each block of them.
    """
    y = forward(x, weight, bias, *options)
    if not isinstance(bias, Tracked):
        return y
    terms = forward(*(np.float32(plain(a) != 0) for a in (x, weight)), None, *options)
    if block := y.tracker.products_per_block:
        y.tracker.met_drift |= bool(np.any(terms > NOTABLE_DRIFT) and bias.value.any())
        terms = terms + np.minimum(terms, math.ceil(math.prod(weight.shape[1:]) / block))
    one_rounding = unit_roundoff(y.tracker.precision.accumulator) * np.abs(bias.value)
    worst = terms * one_rounding.reshape(-1, *[1] * (y.ndim - 2))  # The channels are on axis 1.
    return Tracked(y.tracker, *exact_if_not_finite(y.value, y.error + worst / MARGIN))


def attention_forward_scaling_the_scores(q: Any, k: Any, v: Any, factor: float, *masks: Any) -> Any:
    """FlashAttention multiplies q and k as they are stored, and scales the scores in float32.

    So the scaled q is not an operand that has to be rounded to 16 bits.
    """
    scaled = q * factor
    scaled.stored_as = q.tracker.precision.storage.char
    return attention_forward(scaled, k, v, 1, *masks)


@chunked_attention_forward.register(Tracked)
def _in_one_chunk(*args: Any) -> Any:  # type: ignore[misc]
    """Chunks change no tolerance. The last argument, `keep_weights`, is left out."""
    return attention_forward_scaling_the_scores(*args[:-1])


def attention_backward_from_stored_output(
    dy: Any, q: Any, k: Any, v: Any, weights: Any, factor: float
) -> Any:
    """FlashAttention takes softmax's sum(dweights * weights) as sum(dy * y), from the stored y."""
    dq, dk, dv = attention_backward(dy, q, k, v, weights, factor)
    dy, q, weights = (_grouped(x, k) for x in (dy, q, weights))
    y = stored(weights @ v, dy.tracker.precision.storage)
    dot = (dy * y).sum(axis=-1, keepdims=True)
    slack = Tracked(dy.tracker, np.zeros(weights.shape), abs(factor) * weights.value * dot.error)
    return dq + (slack @ k).reshape(dq.shape), dk + slack.mT @ q, dv
