import math
from collections.abc import Sequence

from refnet._util.windows import Windows
from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.checks import Shape, error_message
from refnet.core.layer import Layer


class Pool2d(Layer):
    """What max and average pooling share: the options, and where the windows lie."""

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size = size = checks.pair(self, "kernel_size", kernel_size, least=1)
        self.stride = size if stride is None else checks.pair(self, "stride", stride, least=1)
        self.padding = checks.pair(self, "padding", padding, least=0)
        self.ceil_mode = checks.flag(self, "ceil_mode", ceil_mode)
        if any(2 * self.padding[axis] > size[axis] for axis in (0, 1)):
            expected = f"at most half of the kernel_size, {size}"
            raise ValueError(error_message(self, "padding", f"is {padding!r}", expected))

    def _windows(self, x: Shape) -> tuple[Windows, Windows]:
        """The windows down the height and across the width of an input of this shape."""
        channel_axes = ("channels",) if len(x) == 3 else ("batch", "channels")
        *_, height, width = checks.matching(self, "x", x, *channel_axes, "height", "width")
        rows, cols = self._windows_along(0, height), self._windows_along(1, width)
        if min(height, width, rows.outputs, cols.outputs) < 1:
            expected = "images of at least {} × {} pixels".format(*self._smallest_image())
            raise ValueError(error_message(self, "x", f"has shape {x}", expected))
        return rows, cols

    def _windows_along(self, axis: int, pixels: int) -> Windows:
        size, stride, padding = self.kernel_size[axis], self.stride[axis], self.padding[axis]
        steps, left_over = divmod(pixels + 2 * padding - size, stride)
        # ceil_mode adds a window for what is left over, unless that would start beyond the image.
        if self.ceil_mode and left_over and (steps + 1) * stride - padding < pixels:
            steps += 1
        return Windows(pixels, size, stride, padding, outputs=steps + 1)

    def _smallest_image(self) -> list[int]:
        return [
            max(1, size - 2 * padding - (stride - 1) * self.ceil_mode)
            for size, stride, padding in zip(
                self.kernel_size, self.stride, self.padding, strict=True
            )
        ]

    def output_shape(self, x: Shape) -> Shape:
        x = checks.shape(self, "x", x)
        rows, cols = self._windows(x)
        return (*x[:-2], rows.outputs, cols.outputs)

    def flops(self, x: Shape) -> int:
        return math.prod(self.output_shape(x)) * math.prod(self.kernel_size)


def as_planes(images: Tensor) -> Tensor:
    """(planes, height, width), where a plane is one channel of one image."""
    return images.reshape(-1, *images.shape[-2:])
