"""Softmax and its relatives as kernels compute them, in place of SciPy's and of PyTorch's."""

from typing import Any

import numpy as np

from refnet.testing.numerics.tracing.array import Traced


def _finite_or_zero(x: Any) -> Any:
    return np.where(np.isfinite(x), x, 0)


def _shift(x: Any, axis: Any) -> Any:
    return _finite_or_zero(np.max(x, axis, keepdims=True))


def _log_sum_about(shift: Any, x: Any, axis: Any) -> Any:
    return shift + np.log(np.sum(np.exp(x - shift), axis, keepdims=True))


def log_sum_exp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Libraries take its gradient as exp(x - y), from the rounded result y.

    Shifting by y changes no value, and gives the derived gradient the error of that rounding.
    """
    y = _log_sum_about(_shift(x, axis), x, axis)
    if isinstance(y, Traced) and y.trace.is_recording:
        y = _log_sum_about(_finite_or_zero(Traced(y.trace, y.numbers, y.is_constant)), x, axis)
    return y if keepdims else np.squeeze(y, axis)


def softmax(x: Any, axis: Any = None) -> Any:
    e = np.exp(x - _shift(x, axis))
    return e / np.sum(e, axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = x - _shift(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
