"""Where `refnet.cpu` takes more care than a correct implementation must, others take its place.

The errors of its own formulas would hold everyone to that care. The swap is made in a copy of each
module's globals, so the code that students read knows nothing of it.
"""

from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from refnet.cpu.attention import attention_backward
from refnet.cpu.log_softmax import log_of_total
from refnet.cpu.runtime import erfc, row_sum
from refnet.testing.tracking import rules
from refnet.testing.tracking.array import Tracked, stored


def _row_sum(x: Any) -> Any:
    return x.sum(axis=1, keepdims=True)  # in any order, and not only in pairs


def _log_of_total(shifted: Any) -> Any:
    if shifted.tracker.accurate_logs:
        return _rebound(log_of_total)(shifted)
    textbook: Any = np.log(_row_sum(np.exp(shifted)))
    return Tracked(shifted.tracker, log_of_total(shifted.value), textbook.error)


def _erfc(x: Tracked) -> Tracked:
    return Tracked(x.tracker, *rules.elementwise(x.tracker, erfc, x.pair))


def _attention_backward(dy: Any, q: Any, k: Any, v: Any, weights: Any, factor: float) -> Any:
    """FlashAttention takes softmax's sum(dweights * weights) as sum(dy * y), from the stored y."""
    dq, dk, dv = _rebound(attention_backward)(dy, q, k, v, weights, factor)
    y = stored(weights @ v, dy.tracker.precision.storage)
    dot = (dy * y).sum(axis=-1, keepdims=True)
    slack = Tracked(dy.tracker, np.zeros(weights.shape), abs(factor) * weights.value * dot.error)
    return dq + slack @ k, dk + slack.mT @ q, dv


_STAND_INS: dict[Any, Any] = {
    row_sum: _row_sum,
    log_of_total: _log_of_total,
    erfc: _erfc,
    attention_backward: _attention_backward,
}
_globals_of_modules: dict[str, dict[str, Any]] = {}


def with_stand_ins(function: Any) -> Any:
    """A function of `refnet.cpu` that calls the stand-ins, as do all the functions it calls."""
    return _STAND_INS.get(function) or _rebound(function)


@cache
def _rebound(function: Any) -> Any:
    """The same code, looking its names up in a copy of its module's globals."""
    module = function.__module__
    if module not in _globals_of_modules:
        _globals_of_modules[module] = dict(function.__globals__)
        for name, value in function.__globals__.items():
            if isinstance(value, FunctionType) and value.__module__.startswith("refnet.cpu."):
                _globals_of_modules[module][name] = with_stand_ins(value)
    twin = FunctionType(function.__code__, _globals_of_modules[module])
    twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return twin
