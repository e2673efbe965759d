"""The two back ends, through which the layers reach their maths.

A layer names the NumPy function that it wants, as in `self.backend.run(softmax_forward, x)`. So an
editor can jump to the formula, and a type checker sees its arguments. The cpu back end calls that
function. The cuda back end calls the one of the same name in the same file of
`refnet/cuda/tuned`.
"""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from refnet import cpu
from refnet._util.dlpack import is_on_a_gpu
from refnet._util.dtypes import compute_type, is_float_type
from refnet.cpu import arithmetic
from refnet.cuda.interop.foreign import ForeignArray
from refnet.cuda.runtime.arrays import DeviceArray, upload

Tensor = Any  # a NumPy array on the cpu back end, and a DeviceArray on the cuda one
Function = Callable[..., Any]
P = ParamSpec("P")
R = TypeVar("R")
NUMPY_TYPES = (np.ndarray, np.generic)


class Backend:
    name: str
    array_types: tuple[type, ...]

    def run(self, function: Callable[P, R], /, *args: P.args, **options: P.kwargs) -> R:
        """Compute a function of `refnet.cpu` on this back end's arrays."""
        raise NotImplementedError

    def adopt(self, value: Any) -> Tensor | None:
        """`value` as this back end's array, if it is already in its memory and not the host's."""
        return None

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        """A NumPy array, or one of this back end's, as one of this back end's with `dtype`."""
        raise NotImplementedError

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return self.asarray(np.zeros(shape, dtype), dtype)

    def to_labels(self, target: Tensor, classes: int, ignore_label: int | None) -> Tensor | None:
        """A device array's labels as int64, or None if they have to be checked on the host."""
        return None

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        self._check_alike("add", a, b)
        return self.run(arithmetic.add, a, b)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        self._check_alike("multiply", a, b)
        return self.run(arithmetic.multiply, a, b)

    def _check_alike(self, name: str, a: Any, b: Any) -> None:
        """NumPy would broadcast two shapes where a kernel cannot, so both back ends refuse."""
        if not (isinstance(a, self.array_types) and isinstance(b, self.array_types)):
            got = f"a {type(a).__name__} and a {type(b).__name__}"
            raise TypeError(f"{name}: got {got}; expected arrays from take_input or a layer")
        first: Tensor = a
        second: Tensor = b
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            got = f"{first.dtype} {first.shape} and {second.dtype} {second.shape}"
            raise ValueError(f"{name}: got {got}; expected one shape and one dtype")

    def __reduce__(self) -> tuple[Any, ...]:
        return backend_named, (self.name,)


class CpuBackend(Backend):
    name = "cpu"
    array_types = NUMPY_TYPES

    def run(self, function: Callable[P, R], /, *args: P.args, **options: P.kwargs) -> R:
        """Widen 16-bit arrays on the way in, and store results as the first argument is stored.

        A tuple inside the result holds statistics, which stay in the compute type.
        """
        return self._in_compute_type(function, args, options)

    @np.errstate(all="ignore")  # NaN and infinity are answers here, as on a GPU
    def _in_compute_type(self, function: Function, args: Any, options: Any) -> Any:
        result = function(*map(_widened, args), **options)
        if isinstance(result, tuple):
            return tuple(self._stored(part, args[0].dtype) for part in result)
        return self._stored(result, args[0].dtype)

    def _stored(self, value: Any, storage: np.dtype) -> Any:
        return np.asarray(value, storage) if isinstance(value, NUMPY_TYPES) else value

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        # In C order, so that the order of a sum, and with it every bit, is the same for any layout.
        if type(array) is np.ndarray and array.dtype == dtype:
            return np.asarray(array, order="C")
        with np.errstate(over="ignore"):
            return np.asarray(array, dtype, order="C")


def _widened(value: Any) -> Any:
    if isinstance(value, np.ndarray) and is_float_type(value.dtype):
        return value.astype(compute_type(value.dtype), copy=False)
    return value


class CudaBackend(Backend):
    """The kernels are imported when they are first needed, so that `import refnet` is quick."""

    name = "cuda"
    array_types = (DeviceArray,)

    def run(self, function: Callable[P, R], /, *args: P.args, **options: P.kwargs) -> R:
        return cuda_twin(function)(*args, **options)

    def adopt(self, value: Any) -> Tensor | None:
        if isinstance(value, DeviceArray):
            return value
        if type(value) is np.ndarray or not is_on_a_gpu(value):
            return None
        return ForeignArray(value).as_device_array()

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        if not isinstance(array, DeviceArray):
            ready = type(array) is np.ndarray and array.dtype == dtype
            return upload(array if ready else CPU.asarray(array, dtype))
        if array.dtype == dtype:
            return array
        from refnet.cuda.tuned.convert import cast

        return cast(array, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        from refnet.cuda.tuned.convert import zeros

        return zeros(shape, dtype)

    def to_labels(self, target: Tensor, classes: int, ignore_label: int | None) -> Tensor | None:
        from refnet.cuda.tuned.convert import to_labels

        return to_labels(target, classes, ignore_label)


CPU, CUDA = CpuBackend(), CudaBackend()


def backend_named(name: str) -> Backend:
    return {"cpu": CPU, "cuda": CUDA}[name]


@cache
def cuda_twin(function: Function) -> Function:
    package, _, file = function.__module__.rpartition(".")
    if package != cpu.__name__:
        raise TypeError(f"run: got {function!r}; expected a function of refnet.cpu")
    return getattr(importlib.import_module(f"refnet.cuda.tuned.{file}"), function.__name__)
