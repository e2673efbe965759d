"""Clipping a layer's gradients before an optimiser's step."""

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from refnet._util.dtypes import compute_type
from refnet.core import checks
from refnet.core.backends import CPU, Backend, Tensor, backend_named
from refnet.core.checks import error_message
from refnet.core.inputs import as_numbers, own_float_type
from refnet.core.layer import Grads, Layer
from refnet.core.names import check_names
from refnet.core.parameters import total_gradient
from refnet.cpu.arithmetic import scale
from refnet.cpu.reduction import reduction_forward
from refnet.cuda import DeviceArray


def clip_by_global_norm(
    grads: Mapping[str, Any], max_norm: float, layer: Layer | None = None
) -> tuple[Grads, float]:
    """The gradients scaled down together, if need be, to a norm of `max_norm`; and their old norm.

    This is gradient norm clipping (Pascanu et al., 2013). The norm is that of all their elements as
    one vector. If it is infinite or NaN, they come back as they are, and the step is best skipped.

    `backward` gives a tied weight's gradient under one name, so it counts once. For a dict in which
    it is spread over several names, give the `layer`, and their sum counts as one gradient.
    """
    caller = clip_by_global_norm
    if not isinstance(grads, Mapping):
        raise TypeError(error_message(caller, "grads", f"is a {type(grads).__name__}", "a dict"))
    max_norm = checks.number(caller, "max_norm", max_norm, lambda v: v > 0, "a number above 0")
    backend: Backend = CPU
    if any(isinstance(grad, DeviceArray) for grad in grads.values()):
        backend = backend_named("cuda", layer.backend.kernels if isinstance(layer, Layer) else None)
    taken = {}
    for name, grad in grads.items():
        array = as_numbers(caller, f"grads[{name!r}]", grad, backend)
        taken[name] = backend.asarray(array, own_float_type(grad, array) or np.float64)

    distinct = list(taken.values()) if layer is None else _by_parameter(backend, taken, layer)
    norm = _global_norm(backend, distinct)
    if not max_norm < norm < math.inf:
        return taken, norm
    return {name: _scaled(backend, grad, max_norm, norm) for name, grad in taken.items()}, norm


def checked_layer(owner: object, layer: Any) -> Layer:
    if not isinstance(layer, Layer):
        got = "is a dict" if isinstance(layer, dict) else f"is a {type(layer).__name__}"
        raise TypeError(error_message(owner, "layer", got, "a Layer"))
    return layer


def _by_parameter(backend: Backend, grads: Grads, layer: Layer) -> list[Tensor]:
    groups = checked_layer(clip_by_global_norm, layer)._aliases()
    check_names(clip_by_global_norm, "grads", grads, [[name] for name in layer._parameters()])
    real = compute_type(layer.dtype or np.float64)
    tied = ([grads[name] for name in names] for names in groups)
    return [total_gradient(backend, parts, real) if parts[1:] else parts[0] for parts in tied]


def _global_norm(backend: Backend, grads: list[Tensor]) -> float:
    """The squares are summed on the back end, so that the host usually reads a single number.

    If they overflow or underflow, the sum is taken again with every element divided by the largest,
    as the BLAS's nrm2 does.
    """
    if not (grads := [grad for grad in grads if grad.size]):
        return 0.0
    real = max((compute_type(grad.dtype) for grad in grads), key=lambda dtype: dtype.itemsize)
    squares = _sum_of_squares(backend, (backend.asarray(grad, real) for grad in grads))
    if math.isnan(squares) or math.sqrt(np.finfo(real).tiny) < squares < math.inf:
        return math.sqrt(squares)

    extremes = (_reduced(backend, grad, op) for grad in grads for op in ("min", "max"))
    largest = max(abs(float(extreme)) for extreme in extremes)
    if largest in (0, math.inf):
        return largest
    power = math.ldexp(1, math.frexp(largest)[1] - 1)  # dividing by a power of two rounds nothing
    scaled = (_scaled(backend, backend.asarray(grad, np.float64), 1, power) for grad in grads)
    return power * math.sqrt(_sum_of_squares(backend, scaled))


def _sum_of_squares(backend: Backend, grads: Iterable[Tensor]) -> float:
    return float(reduce(backend.add, (_reduced(backend, grad, "sumsq") for grad in grads)))


def _reduced(backend: Backend, grad: Tensor, op: str) -> Tensor:
    return backend.run(reduction_forward, grad.reshape(1, grad.size, 1), op, 1.0).reshape(())


def _scaled(backend: Backend, grad: Tensor, numerator: float, denominator: float) -> Tensor:
    """grad * numerator / denominator, even where that ratio is beyond the compute type's range."""
    factor, limits = numerator / denominator, np.finfo(compute_type(grad.dtype))
    if float(limits.tiny) <= factor <= float(limits.max):
        return backend.run(scale, grad, factor)
    root = math.sqrt(numerator) / math.sqrt(denominator)
    halfway = backend.run(scale, backend.asarray(grad, np.float64), root)
    return backend.asarray(backend.run(scale, halfway, root), grad.dtype)
