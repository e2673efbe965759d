"""The seam between the layers and the arrays.

A back end has, as attributes, every function that a module of its package lists in `__all__`:
`backend.softmax_forward` is in `refnet/cpu/softmax.py` or in `refnet/cuda/softmax.py`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refnet._dtypes import compute_type
from refnet.cuda import DeviceArray, to_device

Tensor = Any  # a NumPy array on the cpu back end, and a DeviceArray on the cuda one
Function = Callable[..., Any]


class Backend:
    name: str
    array_types: tuple[type, ...]

    def adopt(self, value: Any) -> Tensor | None:
        """`value` as this back end's array, if it is already in its memory and not the host's."""
        return None

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        """A NumPy array, or one of this back end's, as one of this back end's with `dtype`."""
        raise NotImplementedError

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return self.asarray(np.zeros(shape, dtype), dtype)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._of_twins("add", a, b)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return self._of_twins("multiply", a, b)

    def _of_twins(self, name: str, a: Any, b: Any) -> Tensor:
        """Users' layers call these two, and NumPy would broadcast where a kernel cannot."""
        if not all(isinstance(array, self.array_types) for array in (a, b)):
            came = f"a {type(a).__name__} and a {type(b).__name__}"
            raise TypeError(f"{name}: got {came}; expected arrays from take_input or a layer")
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            came = f"{a.dtype} {a.shape} and {b.dtype} {b.shape}"
            raise ValueError(f"{name}: got {came}; expected one shape and one dtype")
        return self._wrap(functions_of(self.name)[name])(a, b)

    def _wrap(self, function: Function) -> Function:
        return function

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_") or name not in functions_of(self.name):
            raise AttributeError(f"the {self.name} back end has no function {name!r}")
        function = self.__dict__[name] = self._wrap(functions_of(self.name)[name])
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return backend_named, (self.name,)


class CpuBackend(Backend):
    name = "cpu"
    array_types = (np.ndarray, np.generic)

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        # In C order, so that the order of a sum, and with it every bit, is the same for any layout.
        with np.errstate(over="ignore"):
            return np.asarray(array, dtype, order="C")

    def _wrap(self, function: Function) -> Function:
        """Widen float16 on the way in, and store results as the first argument is stored.

        A tuple inside the result holds statistics, which stay in the compute type.
        """

        @wraps(function)
        def in_compute_type(*args: Any, **options: Any) -> Any:
            with np.errstate(all="ignore"):  # NaN and infinity are answers here, as on a GPU
                result = function(*map(self._widen, args), **options)
                if isinstance(result, tuple):
                    return tuple(self._narrow(part, args[0].dtype) for part in result)
                return self._narrow(result, args[0].dtype)

        return in_compute_type

    def _widen(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            return value.astype(compute_type(value.dtype), copy=False)
        return value

    def _narrow(self, value: Any, storage: np.dtype) -> Any:
        return np.asarray(value, storage) if isinstance(value, np.ndarray | np.generic) else value


class CudaBackend(Backend):
    name = "cuda"
    array_types = (DeviceArray,)

    def adopt(self, value: Any) -> Tensor | None:
        if isinstance(value, DeviceArray):
            return value
        if not hasattr(value, "__cuda_array_interface__"):
            return None
        from refnet.cuda.runtime.convert import from_interface

        return from_interface(value)

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        if not isinstance(array, DeviceArray):
            return to_device(CPU.asarray(array, dtype))
        from refnet.cuda.runtime.convert import cast

        return cast(array, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        from refnet.cuda.runtime.convert import zeros

        return zeros(shape, dtype)

    def to_labels(self, target: Tensor, classes: int, ignore_label: int | None) -> Tensor | None:
        from refnet.cuda.runtime.convert import to_labels

        return to_labels(target, classes, ignore_label)


CPU, CUDA = CpuBackend(), CudaBackend()


def backend_named(name: str) -> Backend:
    return {"cpu": CPU, "cuda": CUDA}[name]


@cache
def functions_of(backend: str) -> dict[str, Function]:
    package = importlib.import_module(f"refnet.{backend}")
    modules = [
        importlib.import_module(f"{package.__name__}.{found.name}")
        for found in pkgutil.iter_modules(package.__path__)
        if found.name != "runtime"
    ]
    return {name: getattr(module, name) for module in modules for name in module.__all__}
