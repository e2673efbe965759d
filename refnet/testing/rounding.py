"""How far rounding can move each element of a result, found by trying.

The layer runs in float64 a few times, and each NumPy operation's result is nudged up or down by as
much as rounding in the real type could move it. The spread of the results is large where digits
cancel and small where they do not. So an element of 1e-30 beside one of 1 gets its own tolerance.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refnet._dtypes import compute_type
from refnet.layers.backends import CpuBackend, Tensor
from refnet.layers.base import Layer
from refnet.testing.passes import Results, both_passes, is_float, map_outputs, named_outputs

TRIALS = 8
MARGIN = 8  # allowed = MARGIN * the largest deviation seen + ULPS units in the last place
ULPS = 2

# All other operations, such as exp, are taken to be right to two units in the last place.
_EXACT = {np.negative, np.positive, np.absolute, np.sign, np.maximum, np.minimum, np.floor}
_ROUNDED_ONCE = {np.add, np.subtract, np.multiply, np.divide, np.sqrt, np.square}


class _Noise:
    def __init__(self, storage: np.dtype) -> None:
        self.storage, self.compute = storage, compute_type(storage)
        self.rng = np.random.default_rng(0)
        # A nudge of float64's own size would be lost in float64, so it is scaled up, and back.
        self.gain = 1024 if storage == np.float64 else 1
        self.enabled = False

    def nudge(self, value: Any, magnitude: Any, dtype: np.dtype) -> "_Noisy":
        """`value`, moved by the rounding error of a number of that magnitude and type."""
        if self.enabled:
            limits = np.finfo(dtype)
            size = magnitude * float(limits.eps / 2) + (magnitude > 0) * float(
                limits.smallest_subnormal
            )
            signs = self.rng.integers(0, 2, np.shape(value), np.int8) * 2.0 - 1
            value = np.where(np.isfinite(size), value + self.gain * size * signs, value)
        return self.track(value)

    def track(self, value: Any) -> Any:
        if not _is_float64(value):
            return value
        noisy = np.asarray(value).view(_Noisy)
        noisy.noise = self
        return noisy


class _Noisy(np.ndarray):
    """An array on which arithmetic is nudged, through NumPy's own hooks."""

    noise: _Noise

    def __array_finalize__(self, parent: Any) -> None:
        if isinstance(parent, _Noisy):
            self.noise = parent.noise

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.noise.track(super().__array_function__(func, types, args, kwargs))

    def __array_ufunc__(self, ufunc: Any, method: Any, *args: Any, **options: Any) -> Any:
        def plain(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(np.asarray(v) if isinstance(v, _Noisy) else v for v in values)

        args, out = plain(args), options.pop("out", None)
        apply = getattr(ufunc, method)
        result = apply(*args, **options, **({"out": np.array(out[0])} if out else {}))
        if _is_float64(result) and ufunc not in _EXACT:
            if ufunc is np.matmul or (ufunc is np.add and method == "reduce"):
                # A sum's error follows the size of its terms, and grows with their number.
                magnitude = apply(*map(np.abs, args), **options)
                if ufunc is np.matmul:
                    # Terms that are alike round alike, and their errors add up in full.
                    terms = args[0].shape[-1]
                    magnitude = magnitude * max(1, terms**0.5 / 8) + np.abs(result) * terms / 16
                elif args[0].size > 64 * result.size:
                    magnitude = magnitude * 4
            else:
                magnitude = np.abs(result) * (1 if ufunc in _ROUNDED_ONCE else 4)
            result = self.noise.nudge(result, magnitude, self.noise.compute)
        if out is None:
            return self.noise.track(result)
        out[0][...] = result
        return out[0]


class _NoisyBackend(CpuBackend):
    def __init__(self, noise: _Noise) -> None:
        self._noise = noise

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        return self._noise.track(super().asarray(array, dtype))

    def _narrow(self, value: Any, storage: np.dtype) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return value
        value = np.asarray(value)
        return self._noise.nudge(value, np.abs(value), self._noise.storage)


def allowed_errors(
    layer: Layer, inputs: tuple[Any, ...], dy: np.ndarray, results: Results, **options: Any
) -> Results:
    """For each element of the cpu back end's `results`, how far a correct one may be from it."""
    noise = _Noise(next(iter(named_outputs(dy).values())).dtype)
    twin = layer._converted(_NoisyBackend(noise), np.dtype(np.float64))

    def run() -> Results:
        widened = tuple(noise.track(np.array(x, np.float64)) if is_float(x) else x for x in inputs)
        return both_passes(
            twin, widened, map_outputs(lambda d: noise.track(d.astype(np.float64)), dy), **options
        )

    with np.errstate(all="ignore"):
        exact = run()
        spread = {name: np.zeros(value.shape) for name, value in exact.items()}
        noise.enabled = True
        for _ in range(TRIALS):
            for name, value in run().items():
                spread[name] = np.fmax(spread[name], np.abs(value - exact[name]) / noise.gain)
        return {
            name: MARGIN * spread[name] + ULPS * _unit_in_last_place(value)
            for name, value in results.items()
        }


def _is_float64(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64


def _unit_in_last_place(value: np.ndarray) -> np.ndarray:
    size = np.abs(value)
    # The gap below, since above the largest number there is none.
    return np.maximum(size - np.nextafter(size, 0), np.spacing(size * 0)).astype(np.float64)
