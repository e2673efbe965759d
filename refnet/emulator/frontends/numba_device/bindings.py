"""The two ways in which Numba calls the CUDA driver, each mapped onto a function of plain numbers.

numba-cuda calls through NVIDIA's package cuda.bindings, and the built-in target through ctypes.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NoReturn

from refnet.compiler.availability import has_numba_cuda

Call = Callable[..., Any]
OUTPUT_TYPES: tuple[type, ...] = type(ctypes.byref(ctypes.c_int())), ctypes.Array

# The results that cuda.bindings wraps in a class, of which Numba makes use.
RESULT_CLASSES = {
    "cuCtxGetCurrent": "CUcontext",
    "cuMemAlloc": "CUdeviceptr",
    "cuMemAllocManaged": "CUdeviceptr",
    "cuMemHostGetDevicePointer": "CUdeviceptr",
    "cuStreamCreate": "CUstream",
}


def as_numba_calls_it(name: str, function: Call) -> Call:
    return _for_cuda_bindings(name, function) if has_numba_cuda() else _for_ctypes(function)


def _for_cuda_bindings(name: str, function: Call) -> Call:
    """Results are returned. An argument may be wrapped in a class, which `int` takes off."""
    from cuda.bindings import driver

    if name not in RESULT_CLASSES:
        return function
    return lambda *args: getattr(driver, RESULT_CLASSES[name])(function(*args))


def _for_ctypes(function: Call) -> Call:
    """As in C, the first arguments are references or buffers in which to store the results."""

    def call(*args: Any) -> None:
        outputs: list[Any] = [getattr(a, "_obj", a) for a in args if isinstance(a, OUTPUT_TYPES)]
        inputs = [getattr(a, "value", a) or 0 for a in args[len(outputs) :]]  # None is NULL.
        if (results := function(*inputs)) is not None:
            results = results if isinstance(results, tuple) else (results,)
            for output, result in zip(outputs, results, strict=True):
                output.value = result

    return call


def constants(enumeration: str) -> Any:
    """What holds the constants of one of CUDA's enumerations, such as CUresult, as attributes."""
    if not has_numba_cuda():
        from numba.cuda.cudadrv import enums

        return enums
    from cuda.bindings import driver

    return getattr(driver, enumeration)


def fail(status: str, message: str) -> NoReturn:
    from numba.cuda.cudadrv.driver import CudaAPIError

    name = f"CUDA_ERROR_{status}"
    raise CudaAPIError(getattr(constants("CUresult"), name), f"{name}: {message}")
