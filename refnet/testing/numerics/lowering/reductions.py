"""Sums, scans, statistics and products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refnet.testing.numerics.lowering.table import RULES, lowers
from refnet.testing.numerics.tracing import logits
from refnet.testing.numerics.tracking.duck_array import axes_of, plain


def _axes(x: Any, dim: Any) -> tuple[int, ...]:
    """To PyTorch an empty list means all axes, and a scalar has an axis 0."""
    return axes_of(x, None if dim == [] or x.ndim == 0 else dim)


def _reduced(function: Callable[..., Any], x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return function(x, _axes(x, dim), keepdims=keepdim)


_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "prod": np.prod}
_REDUCTIONS |= {"amax": np.max, "amin": np.min}
RULES |= {name: partial(_reduced, function) for name, function in _REDUCTIONS.items()}


def _scanned(ufunc: Any, x: Any, dim: int) -> Any:
    return ufunc.accumulate(x, dim) if x.ndim else x


_SCANS = {"cumsum": np.add, "cumprod": np.multiply, "logcumsumexp": np.logaddexp}
RULES |= {name: partial(_scanned, ufunc) for name, ufunc in _SCANS.items()}


@lowers("var.correction")
def _variance(x: Any, dim: Any, correction: Any, keepdim: bool) -> Any:
    return np.var(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


@lowers("std.correction")
def _standard_deviation(x: Any, dim: Any, correction: Any, keepdim: bool) -> Any:
    return np.sqrt(_variance(x, dim, correction, keepdim))


def _with_mean(spread: Callable[..., Any], x: Any, dim: Any, correction: Any, keepdim: bool) -> Any:
    return spread(x, dim, correction, keepdim), _reduced(np.mean, x, dim, keepdim)


RULES["var_mean.correction"] = partial(_with_mean, _variance)
RULES["std_mean.correction"] = partial(_with_mean, _standard_deviation)


@lowers("linalg_vector_norm")
def _norm(x: Any, order: float, dim: Any, keepdim: bool) -> Any:
    if math.isinf(order):
        return _reduced(np.max if order > 0 else np.min, abs(x), dim, keepdim)
    if order in (0, 1):
        return _reduced(np.sum, abs(x) if order else x != 0, dim, keepdim)
    total = _reduced(np.sum, np.square(x) if order == 2 else abs(x) ** order, dim, keepdim)
    root = np.sqrt(total) if order == 2 else total ** (1 / order)
    # The root has no slope at 0, where PyTorch takes the subgradient 0.
    return np.where(plain(total) == 0, 0, root)


@lowers("cdist")
def _distances(a: Any, b: Any, order: float, compute_mode: Any) -> Any:
    return _norm(a[..., :, None, :] - b[..., None, :, :], order, -1, keepdim=False)


@lowers("logsumexp")
def _log_sum_exp(x: Any, dim: Any, keepdim: bool) -> Any:
    return logits.log_sum_exp(x, _axes(x, dim), keepdims=keepdim)


@lowers("softmax", "_softmax")
def softmax(x: Any, dim: int, half_to_float: bool = False) -> Any:
    return logits.softmax(x, _axes(x, dim))


@lowers("log_softmax", "_log_softmax")
def _log_softmax(x: Any, dim: int, half_to_float: bool = False) -> Any:
    return logits.log_softmax(x, _axes(x, dim))


RULES |= dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], np.matmul)


@lowers("addmm", "baddbmm", "addmv")
def _add_product(c: Any, a: Any, b: Any, beta: float, alpha: float) -> Any:
    return (a @ b) * alpha + c * beta if beta else (a @ b) * alpha  # beta = 0 ignores even a NaN


@lowers("linear")
def _linear(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight.T if bias is None else x @ weight.T + bias
