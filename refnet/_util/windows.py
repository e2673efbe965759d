"""Where a pooling layer's windows lie along one axis of an image. Both back ends are given this."""

from collections.abc import Iterator
from typing import NamedTuple


class Windows(NamedTuple):
    """Window i starts at pixel i * stride - padding. Its `size` places are called its taps.

    pixel        -1  0  1  2  3  4       size 3, stride 2, padding 1
    window 0      0  1  2                Tap 0 of window 0 lies on the padding,
    window 1            0  1  2          and pixel 1 is in two windows.
    """

    pixels: int
    size: int
    stride: int
    padding: int
    outputs: int  # the number of windows

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap, with the windows in which it lies on the image, and the pixels under it."""
        for tap in range(self.size):
            offset = tap - self.padding
            first = max(0, -(offset // self.stride))
            last = min(self.outputs - 1, (self.pixels - 1 - offset) // self.stride)
            if first <= last:
                start, end = first * self.stride + offset, last * self.stride + offset
                yield tap, slice(first, last + 1), slice(start, end + 1, self.stride)
