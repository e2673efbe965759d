"""Between NumPy's arrays and other libraries'. PyTorch is imported only for those who ask."""

import array
from typing import Any

import numpy as np

from refnet._util.dlpack import as_host_array, is_on_a_gpu, is_torch_tensor
from refnet.cuda import to_device
from refnet.testing.numerics.precision import is_float

PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")


def is_array(x: Any) -> bool:
    """Whether this is some library's array, and so has a dtype, as a list or a float has not."""
    return isinstance(x, memoryview | array.array) or any(hasattr(x, name) for name in PROTOCOLS)


def to_host(x: Any) -> np.ndarray:
    """A check only reads values, so it also takes an array on a GPU or in an autograd graph."""
    if is_torch_tensor(x):
        x = x.detach().cpu()
    elif type(x).__module__.startswith("cupy"):
        x = x.get()
    elif not hasattr(x, "__array__") and is_on_a_gpu(x):
        x = to_device(x)
    return as_host_array(x)


def arrays_on_host(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Other libraries' arrays as NumPy's. Anything else, such as a list or None, stays as it is."""
    return tuple(to_host(x) if is_array(x) and not isinstance(x, np.ndarray) else x for x in values)


def to_torch(x: np.ndarray, device: Any) -> Any:
    """A tensor with the same strides. `Tensor.to` would close the gaps in a view."""
    import torch

    backing = x if x.base is None else x.base
    assert isinstance(backing, np.ndarray)
    flat = backing.ravel("K")
    bits = torch.from_numpy(flat.view(f"i{x.itemsize}") if is_float(x) else flat)
    tensor = bits.view(getattr(torch, x.dtype.name)).to(device or "cpu")
    offset = (x.ctypes.data - backing.ctypes.data) // x.itemsize
    return tensor.as_strided(x.shape, [step // x.itemsize for step in x.strides], offset)
