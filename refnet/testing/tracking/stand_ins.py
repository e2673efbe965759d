"""Where `refnet.cpu` takes more care than a correct implementation must, others take its place.

The errors of its own formulas would hold everyone to that care. The swap is made in a copy of each
module's globals, so the code that students read knows nothing of it.
"""

import sys
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from refnet.cpu.log_softmax import log_of_total
from refnet.testing.tracking import rules
from refnet.testing.tracking.array import Tracked


def _row_sum(x: Any) -> Any:
    return x.sum(axis=1, keepdims=True)  # in any order, and not only in pairs


def _log_of_total(shifted: Any) -> Any:
    if shifted.tracker.accurate_logs:
        return _rebound(log_of_total)(shifted)
    textbook: Any = np.log(_row_sum(np.exp(shifted)))
    return Tracked(shifted.tracker, log_of_total(shifted.value), textbook.error)


def _erfc(x: Tracked) -> Tracked:
    erfc = sys.modules["refnet.cpu.runtime"].erfc
    return Tracked(x.tracker, *rules.elementwise(x.tracker, erfc, x.pair))


_STAND_INS = {"row_sum": _row_sum, "log_of_total": _log_of_total, "erfc": _erfc}


def with_stand_ins(function: Any) -> Any:
    """A function of `refnet.cpu` that calls the stand-ins, as do all the functions it calls."""
    return _STAND_INS.get(function.__name__) or _rebound(function)


_namespaces: dict[str, dict[str, Any]] = {}


@cache
def _rebound(function: Any) -> Any:
    if function.__module__ not in _namespaces:
        namespace = _namespaces[function.__module__] = dict(function.__globals__)
        for name, value in function.__globals__.items():
            if isinstance(value, FunctionType) and value.__module__.startswith("refnet.cpu."):
                namespace[name] = with_stand_ins(value)
    namespace = _namespaces[function.__module__]
    return FunctionType(function.__code__, namespace, argdefs=function.__defaults__)
