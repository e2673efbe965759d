import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape, error_message
from refnet.core.initializers import Initializer, Seed, generator, initialize
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.cpu.conv2d import Padding, Pair, conv2d_backward, conv2d_forward

MAX_COUNT = 2**30  # of weights, and of pixels in a padded batch: the kernel numbers both in 32 bits


@cache_type
class Conv2dCache(NamedTuple):
    x: Tensor
    weight: Tensor


@register("conv2d")
class Conv2d(Layer):
    """Each filter's dot product with each patch of the zero-padded image, plus a bias.

    x: (batch, in_channels, height, width), or one image without the batch axis.
    weight: (out_channels, in_channels / groups, *kernel_size). bias: (out_channels,).
    A size is one integer or a pair, (height, width). `padding` may also be "valid" or "same".
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.in_channels = checks.integer(self, "in_channels", in_channels, least=1)
        self.out_channels = checks.integer(self, "out_channels", out_channels, least=1)
        self.kernel_size = checks.pair(self, "kernel_size", kernel_size, least=1)
        self.stride = checks.pair(self, "stride", stride, least=1)
        self.padding = self._checked_padding(padding)
        self.dilation = checks.pair(self, "dilation", dilation, least=1)
        self.groups = checks.integer(self, "groups", groups, least=1)
        self.bias = checks.flag(self, "bias", bias)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            expected = f"a divisor of in_channels, {in_channels}, and out_channels, {out_channels}"
            raise ValueError(error_message(self, "groups", f"is {groups}", expected))

        rng = generator(self, seed)
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        if math.prod(shape) > MAX_COUNT:
            expected = f"fewer elements: the limit is {MAX_COUNT:,}"
            raise ValueError(error_message(self, "weight", f"would have shape {shape}", expected))
        fan_in = math.prod(shape[1:])
        params = {"weight": initialize(self, "weight_init", weight_init, shape, fan_in, rng)}
        if bias:
            params["bias"] = initialize(self, "bias_init", bias_init, shape[:1], fan_in, rng)
        self.params = params

    def _checked_padding(self, padding: Any) -> Pair | str:
        if not isinstance(padding, str):
            return checks.pair(self, "padding", padding, least=0)
        if padding == "same" and self.stride != (1, 1):
            expected = f"numbers, since no padding keeps the size with a stride of {self.stride}"
            raise ValueError(error_message(self, "padding", "is 'same'", expected))
        return checks.choice(self, "padding", padding, ("valid", "same"))

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, Conv2dCache]:
        x = self.take_input(x)
        shape = self.output_shape(x.shape)
        weight, bias = self._param("weight"), self._param("bias") if self.bias else None
        y = self.backend.run(conv2d_forward, _as_batch(x), weight, bias, *self._options())
        return y.reshape(shape), Conv2dCache(x, weight)

    def backward(self, dy: Any, cache: Conv2dCache) -> Backward:
        check_cache(self, cache, Conv2dCache)
        x, weight = cache
        dy = self.take_gradient(dy, self.output_shape(x.shape), x.dtype)
        dx, dweight, dbias = self.backend.run(
            conv2d_backward, _as_batch(dy), _as_batch(x), weight, self.bias, *self._options()
        )
        grads = {"weight": dweight, "bias": dbias} if self.bias else {"weight": dweight}
        return (dx.reshape(x.shape),), grads

    def output_shape(self, x: Shape) -> Shape:
        x = checks.shape(self, "x", x)
        batch_axis = () if len(x) == 3 else ("batch",)
        checks.matching(self, "x", x, *batch_axis, self.in_channels, "height", "width")
        padded = [n + sum(self._padding_of(axis)) for axis, n in enumerate(x[-2:])]
        sizes = [(padded[axis] - self._span(axis)) // self.stride[axis] + 1 for axis in (0, 1)]
        if min(sizes) < 1:
            got = f"has shape {x}, and its images are {padded[0]} × {padded[1]} with their padding"
            expected = f"at least the kernel's span, {self._span(0)} × {self._span(1)}"
            raise ValueError(error_message(self, "x", got, expected))
        if (pixels := math.prod([*x[:-3], *padded])) > MAX_COUNT:
            got = f"has shape {x}, which is {pixels:,} pixels with its padding"
            expected = f"fewer at a time: the limit is {MAX_COUNT:,}"
            raise ValueError(error_message(self, "x", got, expected))
        return (*x[:-3], self.out_channels, *sizes)

    def flops(self, x: Shape) -> int:
        fan_in = self.in_channels // self.groups * math.prod(self.kernel_size)
        return math.prod(self.output_shape(x)) * (2 * fan_in + self.bias)

    def _options(self) -> tuple[Pair, Padding, Pair, int]:
        return self.stride, (self._padding_of(0), self._padding_of(1)), self.dilation, self.groups

    def _span(self, axis: int) -> int:
        """The pixels from the kernel's first tap to its last, along the height or the width."""
        return self.dilation[axis] * (self.kernel_size[axis] - 1) + 1

    def _padding_of(self, axis: int) -> Pair:
        """Before and after the image. As in PyTorch, "same" puts an odd one after it."""
        if isinstance(self.padding, tuple):
            return self.padding[axis], self.padding[axis]
        total = self._span(axis) - 1 if self.padding == "same" else 0
        return total // 2, total - total // 2


def _as_batch(images: Tensor) -> Tensor:
    return images.reshape(1, *images.shape) if len(images.shape) == 3 else images
