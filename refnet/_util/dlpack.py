"""Telling where another library's array is, and reading one that is on the host.

DLPack is the exchange protocol of the Python array API standard. The CUDA Array Interface is an
older one, for NVIDIA GPUs alone. `refnet/cuda/interop/foreign.py` reads arrays that are on a GPU.

NumPy's DLPack has no bfloat16. So NumPy handles such an array as uint16, and the type's code is
changed in the capsule, which is made for one exchange alone.
"""

import ctypes
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from refnet._util.dtypes import as_bits, as_dtype, is_bfloat16

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLDeviceType, in dlpack.h
UNSIGNED, BFLOAT = 1, 4  # DLDataTypeCode

# The standard asks for BufferError, and NumPy raises RuntimeError for a dtype that it lacks.
DLPACK_ERRORS = (BufferError, RuntimeError)


def is_on_a_gpu(value: Any) -> bool:
    if is_torch_tensor(value):  # One on the emulator's card is not, and only its DLPack says so.
        return offers_gpu_dlpack(value)
    return offers_gpu_dlpack(value) or hasattr(value, "__cuda_array_interface__")


def offers_gpu_dlpack(value: Any) -> bool:
    # An array may be on a device that DLPack has no name for, or on several.
    with suppress(AttributeError, BufferError, ValueError):
        return value.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)
    return False


def is_torch_tensor(value: Any) -> bool:
    """PyTorch is not imported for this: whoever has a tensor has imported it already."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_host_array(value: Any) -> np.ndarray:
    """Any library's host array as NumPy's: `np.asarray`, or `from_dlpack` where that fails."""
    try:
        array = np.asarray(value)
    except TypeError:  # from PyTorch, for bfloat16
        if is_on_a_gpu(value) or not hasattr(value, "__dlpack__"):
            raise
    else:  # An array that offers only DLPack has been wrapped as one Python object.
        if array.dtype != object or array is value or not hasattr(value, "__dlpack__"):
            return array
    try:
        return from_dlpack(value)
    except DLPACK_ERRORS as error:
        raise TypeError(str(error)) from error


def from_dlpack(value: Any) -> np.ndarray:
    """A NumPy array over the same memory. Unlike `np.from_dlpack`, this takes bfloat16 too."""
    if is_torch_tensor(value):
        return _view_of_storage(value)
    relabelled = False

    def export(**options: Any) -> Any:
        nonlocal relabelled
        capsule = value.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if relabelled := (tensor.code, tensor.bits) == (BFLOAT, 16):
            tensor.code = UNSIGNED
        return capsule

    array = np.from_dlpack(SimpleNamespace(__dlpack__=export))
    return array.view(as_dtype("bfloat16")) if relabelled else array


def _view_of_storage(tensor: Any) -> np.ndarray:
    """A tensor as a view of its whole storage, which is shared as bytes.

    So any dtype comes through, and the emulator can tell how a slice is aligned in its allocation.
    """
    import ml_dtypes
    import torch

    if tensor.requires_grad:
        raise BufferError("the tensor requires a gradient; pass tensor.detach()")
    if tensor.layout != torch.strided or tensor.untyped_storage().device.type != "cpu":
        raise BufferError("it is not a dense tensor on the CPU")
    if tensor.is_neg() or tensor.is_conj():
        raise BufferError("the tensor is a negated or conjugated view; pass tensor.clone()")
    type_name = str(tensor.dtype).removeprefix("torch.")
    dtype = np.dtype(getattr(ml_dtypes, type_name, type_name))
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    memory = np.from_dlpack(as_bytes)
    offset, *strides = (n * dtype.itemsize for n in (tensor.storage_offset(), *tensor.stride()))
    return np.ndarray(tensor.shape, dtype, memory, offset, strides)


def to_dlpack(array: np.ndarray, **options: Any) -> Any:
    """`array.__dlpack__`, which also takes bfloat16."""
    capsule = as_bits(array).__dlpack__(**options)
    if is_bfloat16(array.dtype):
        _tensor_in(capsule).code = BFLOAT
    return capsule


class _Tensor(ctypes.Structure):
    """The start of DLTensor, as far as its type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


# Where the DLTensor is, by the capsule's name. Since DLPack 1.0 a header comes before it.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> _Tensor:
    if (name := _name_of(capsule)) not in _OFFSETS:
        raise BufferError(f"the capsule is named {name!r}; expected an unused one of DLPack's")
    return _Tensor.from_address(_address_in(capsule, name) + _OFFSETS[name])
