"""Views and writes, for Traced arrays, which never share their elements.

A tensor is a shape, strides and an offset into a flat storage. With one Traced array for each
storage, every view is a way to read that array, and a write through one view is seen by all.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from refnet.testing.numerics.tracing.array import Traced


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def view(self, storage: np.ndarray) -> np.ndarray:
        flat = np.ravel(storage)[self.offset :]
        strides = [step * flat.itemsize for step in self.strides]
        return as_strided(flat, self.shape, strides, writeable=False)


def layout_of(tensor: Any) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


class Memory:
    """What one storage holds. It starts with the array for a tensor that fills the storage."""

    def __init__(self, tensor: Any, array: Traced) -> None:
        self._fill(tensor, array)

    def _fill(self, tensor: Any, array: Any) -> None:
        self.views = {layout_of(tensor): array}  # those that were read since the last write
        # Its elements are in the storage's order, whatever its shape.
        self._contents = array
        if not tensor.is_contiguous():
            self._contents = np.transpose(array, np.argsort(np.negative(tensor.stride())))

    def read(self, tensor: Any) -> Traced:
        if (layout := layout_of(tensor)) not in self.views:
            self.views[layout] = self._contents.moved(layout.view)
        return self.views[layout]

    def write(self, tensor: Any, array: Traced) -> None:
        if tensor.numel() == self._contents.size:
            return self._fill(tensor, array)
        self._contents, self.views = np.ravel(self._contents), {}
        self._contents[layout_of(tensor).view(np.arange(self._contents.size)).copy()] = array
