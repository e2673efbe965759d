"""Between NumPy's arrays and other libraries'. PyTorch is imported only for those who ask."""

import sys
from typing import Any

import numpy as np

from refnet._util.dtypes import FLOAT_TYPES


def to_host(x: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return np.asarray(x.get() if type(x).__module__.startswith("cupy") else x)
    x = x.detach().cpu()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(FLOAT_TYPES["bfloat16"].dtype)
    return x.numpy()


def to_torch(x: np.ndarray, device: Any) -> Any:
    """A tensor with the same strides. `Tensor.to` would close the gaps in a view."""
    import torch

    backing = x if x.base is None else x.base
    assert isinstance(backing, np.ndarray)
    flat = backing.ravel("K")
    bits = torch.from_numpy(flat.view(np.int16) if x.dtype.name == "bfloat16" else flat)
    tensor = bits.view(getattr(torch, x.dtype.name)).to(device or "cpu")
    offset = (x.ctypes.data - backing.ctypes.data) // x.itemsize
    return tensor.as_strided(x.shape, [step // x.itemsize for step in x.strides], offset)
