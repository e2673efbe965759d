"""Which pixels a pooling window holds, and which windows hold a pixel, along one axis."""

from numba import cuda

from refnet._util.windows import Windows


@cuda.jit(device=True)
def start_of(window: int, windows: Windows) -> int:
    """The pixel under the window's first tap. It is negative on the padding."""
    return window * windows.stride - windows.padding


@cuda.jit(device=True)
def pixels_in(window: int, windows: Windows) -> range:
    start = start_of(window, windows)
    return range(max(start, 0), min(start + windows.size, windows.pixels))


@cuda.jit(device=True)
def windows_over(pixel: int, windows: Windows) -> range:
    """The windows that start at or before the pixel, but not so early that they end before it."""
    first = (pixel + windows.padding - windows.size) // windows.stride + 1
    last = (pixel + windows.padding) // windows.stride
    return range(max(first, 0), min(last + 1, windows.outputs))
