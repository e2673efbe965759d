"""Monte Carlo arithmetic (Parker, 1997): every operation's result is moved by a random rounding.

A few such runs show how far rounding moves each output of a whole network. Their errors cancel
where real ones would, which running errors never do, and a run costs little more than a plain one.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refnet._util.dtypes import compute_type, is_float_type
from refnet.core.backends import CPU, CpuBackend, Function, Tensor
from refnet.cpu.gelu import gelu_forward
from refnet.cpu.rotary import rotary_forward
from refnet.testing.numerics.precision import rounded, unit_roundoff
from refnet.testing.numerics.tracking.rules import EXACT

FAST_MATH = 4  # in 32 bits, a GPU's exp, rsqrt and division may be this many roundings out
_PRODUCTS = {np.dot, np.inner, np.tensordot, np.einsum}


class MonteCarloBackend(CpuBackend):
    """Computes in float64, with the rounding errors of an implementation in `dtype`."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self._rng = dtype, np.random.default_rng(0)
        self.accumulator_unit = unit_roundoff(compute_type(dtype))
        self.statistics_unit = FAST_MATH * self.accumulator_unit
        self.unit = max(unit_roundoff(dtype), self.statistics_unit)

    def noise(self, shape: tuple[int, ...], unit: float) -> np.ndarray:
        """Relative errors, uniform between -unit and unit."""
        return self._rng.uniform(-unit, unit, shape)

    def perturbed(self, x: Any, unit: float) -> np.ndarray:
        factor = self.noise(np.shape(x), unit)
        factor += 1
        return np.multiply(factor, np.asarray(x), out=factor)

    def noisy(self, x: Any, unit: float | None = None) -> Any:
        """A float array as one whose operations are perturbed. Anything else stays as it is."""
        if not _is_float_array(x):
            return x
        view = np.asarray(x).view(Noisy)
        view.backend, view.unit = self, unit or self.unit
        return view

    def adopt(self, value: Any) -> Tensor | None:
        return value if isinstance(value, Noisy) else None

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        return self.noisy(CPU.asarray(array, dtype))

    def _in_compute_type(self, function: Function, args: Any, options: Any) -> Any:
        if function is rotary_forward:
            # Others compute angles in 32 bits, and `model.to(dtype)` rounds their frequencies.
            x, positions, frequencies, *rest = args
            frequencies = rounded(frequencies, self.dtype).astype(np.float64)
            args = (x, positions, self.noisy(frequencies, self.statistics_unit), *rest)
        y = super()._in_compute_type(function, args, options)
        if function is gelu_forward:
            # Others write x / 2 * (1 + tanh(...)), whose sum cancels where x is negative.
            x = np.asarray(args[0])
            lost = np.fmin(np.abs(np.asarray(y)), self.unit * np.abs(x) / 4)
            return self.noisy(np.asarray(y) + self.noise(x.shape, 1) * lost)
        return y

    def _stored(self, value: Any, storage: np.dtype | None) -> Any:
        if not _is_float_array(value):
            return value
        is_rounded = isinstance(value, Noisy) and value.unit == self.unit
        return self.noisy(value if is_rounded else self.perturbed(value, self.unit))


class Noisy(np.ndarray):
    """An array whose operations round by `unit`, or by the largest unit among their operands.

    A sum has the unit of the accumulator. So a row's statistics stay in 32 bits, as kernels keep
    them, until they meet a 16-bit array again.
    """

    backend: MonteCarloBackend
    unit: float

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, Noisy):
            vars(self).update(vars(source))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        backend = self.backend
        unit = max((x.unit for x in args if isinstance(x, Noisy)), default=self.unit)
        operands = [np.asarray(x) if isinstance(x, Noisy) else x for x in args]
        if "out" in options:
            options["out"] = tuple(x if x is None else np.asarray(x) for x in options["out"])
        operation = getattr(ufunc, method)

        error = 0.0 if ufunc.__name__ in EXACT or ufunc.__name__ == "clip" else unit
        if ufunc is np.matmul:
            terms = np.shape(operands[0])[-1]
            error = math.hypot(unit, _perturb_terms(backend, operands, terms))
        elif ufunc is np.add and method in ("reduce", "accumulate"):
            terms = np.prod(_summed_sizes(operands[0].shape, options.get("axis", 0)))
            error, unit = _perturb_terms(backend, operands, terms), backend.statistics_unit

        result = operation(*operands, **options)
        if not _is_float_array(result):
            return result
        result = np.asarray(result)
        if error:
            result[...] = backend.perturbed(result, error)
        return backend.noisy(result, unit)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        backend = self.backend
        if function in _PRODUCTS:
            operands = list(args)
            terms = max(max(x.shape, default=1) for x in args if _is_float_array(x))
            error = math.hypot(self.unit, _perturb_terms(backend, operands, terms))
            operands = [np.asarray(x) if isinstance(x, Noisy) else x for x in operands]
            return backend.noisy(backend.perturbed(function(*operands, **options), error))
        result = super().__array_function__(function, types, args, options)
        return result if isinstance(result, Noisy) else backend.noisy(result)


def _perturb_terms(backend: MonteCarloBackend, operands: list[Any], terms: int) -> float:
    """Adding n terms in order rounds each about √n times. Returns that relative error.

    It is put on the smallest operand, which matters where terms cancel. The caller puts it on the
    result too, which matters where they do not.
    """
    error = backend.accumulator_unit * math.sqrt(terms)
    floats = [i for i, x in enumerate(operands) if _is_float_array(x)]
    if floats:
        smallest = min(floats, key=lambda i: operands[i].size)
        operands[smallest] = backend.perturbed(operands[smallest], error)
    return error


def _summed_sizes(shape: tuple[int, ...], axis: Any) -> Any:
    return shape if axis is None or not shape else np.take(shape, axis)


def _is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and is_float_type(x.dtype)
