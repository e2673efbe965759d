"""The convolution's cases. A candidate reads the channels and the kernel's size from the weight.

It cannot see the stride, padding, dilation and groups there, so those stay as the options say.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.core.checks import Shape
from refnet.layers.conv2d import Conv2d
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.cases.rows import MANY_ROWS, ordinary
from refnet.testing.sizes import LARGEST_TESTED, Rule, Size, Sizes, SizeSpec

Pair = tuple[int, int]

KERNELS = [(1, 1), (2, 2), (3, 3), (1, 3), (3, 1), (5, 4), (7, 7), (11, 11)]
USUAL_KERNEL = (3, 2)  # neither square nor symmetric about a tap


def measure(case: CaseInputs) -> Sizes:
    batch, channels, height, width = case.inputs[0].shape
    sizes = (batch, channels, case.options["out_channels"], height, width)
    return dict(zip(SIZES.sizes, sizes, strict=True))


def work(sizes: Sizes) -> float:
    batch, channels, filters, height, width = sizes.values()
    m, k, n = filters, channels * math.prod(USUAL_KERNEL), batch * height * width
    return (m * k + k * n + m * n) / 2 + m * k * n / 200


def window_of(request: CaseRequest, kernel_size: Any) -> Conv2d:
    """A layer of one channel, which reads the options that say how the window slides."""
    options = {name: request.option(name) for name in ("stride", "padding", "dilation")}
    return Conv2d(1, 1, kernel_size, **options, weight_init=0.0)


def smallest_image(window: Conv2d) -> list[int]:
    return [max(1, window._span(axis) - sum(window._padding_of(axis))) for axis in (0, 1)]


def implied_rules(request: CaseRequest) -> dict[str, Rule | None]:
    groups = request.option("groups")
    multiples = range(groups, groups * LARGEST_TESTED, groups) if groups > 1 else None
    rules = {name: request.option(name) or multiples for name in ("in_channels", "out_channels")}
    if (kernel_size := request.option("kernel_size")) is not None:
        least = smallest_image(window_of(request, kernel_size))
        rules["height"], rules["width"] = (range(n, n + LARGEST_TESTED) for n in least)
    return rules


SIZES = SizeSpec(
    {
        "batch": Size(257, usual=2),
        "in_channels": Size(513, is_width=True),
        "out_channels": Size(513, is_width=True),
        "height": Size(257, is_width=True),
        "width": Size(257, is_width=True),
    },
    measure,
    work,
    max_work=600_000,
    main_pair=("in_channels", "out_channels"),
    implied_rules=implied_rules,
)


def values(kind: str, rng: np.random.Generator, x_shape: Shape, weight_shape: Shape) -> list[Any]:
    """x and the weight."""
    x, weight = ordinary(rng, x_shape), rng.normal(size=weight_shape)
    if kind == "integers":  # the sum is exact, so one lost term among thousands shows
        return [rng.choice([-1.0, 1, 2, 3], x_shape), rng.choice([1.0, 2], weight_shape)]
    if kind == "long-sum":
        return [np.ones(x_shape), np.full(weight_shape, 0.5)]
    if kind == "large-sum":  # each product overflows float16, and the later channels cancel them
        signs = np.sign(np.arange(weight_shape[1]) - (weight_shape[1] - 1) / 2)
        return [np.full(x_shape, 320.0), 256 * signs[:, None, None] + np.rint(weight) / 4]
    if kind == "tiny":  # each product underflows in float16, and their sum does not
        return [np.abs(rng.normal(size=x_shape)) * 2.0**-11, np.abs(weight) * 2.0**-12]
    if kind == "wide-range":  # one scale for the whole batch would lose the dark images
        x *= np.resize([2.0**-10, 1, 2.0**8], (len(x), 1, 1, 1))
    # A kernel that reads its padding from the next row or image, and multiplies that by 0, spreads
    # the NaN.
    if kind == "nan":
        x[len(x) // 2, 0, 0, 0] = x[0, -1, x_shape[2] // 2, -1] = np.nan
    return [x, weight / math.sqrt(weight[0].size)]


def convolution_cases(request: CaseRequest) -> Iterator[CaseInputs]:
    groups, fixed_kernel = request.option("groups"), request.option("kernel_size")

    def case(kind: str, sizes: Sizes, kernel: Pair = USUAL_KERNEL) -> Iterator[CaseInputs]:
        batch, channels, filters, *image = sizes.values()
        width = max(channels, filters, *image)
        if not (request.wants(kind, width) and request.rules.allow(sizes)):
            return
        window = window_of(request, fixed_kernel or largest_kernel(kernel, image))
        request.check_fits(kind, batch, channels, *image)
        places = window.output_shape((batch, 1, *image))
        request.check_fits(kind, channels, *window.kernel_size, *places)  # the patches
        request.check_fits(kind, *(shape := (filters, channels // groups, *window.kernel_size)))
        x, weight = values(kind, request.rng(kind, sizes, kernel), (batch, channels, *image), shape)
        options = {"in_channels": channels, "out_channels": filters, "kernel_size": shape[2:]}
        params = {"weight": weight}
        # A bias would make the sum of integers inexact, and would hide the sum of tiny products.
        if kind in ("integers", "tiny"):
            params["bias"] = np.zeros(filters)
        yield CaseInputs(kind, width, (x,), options, params, 1.0 if kind == "long-sum" else None)

    def largest_kernel(wanted: Pair, image: list[int]) -> list[int]:
        """As much of the wanted kernel as fits in the padded image."""
        window = window_of(request, wanted)
        room = [n + sum(window._padding_of(axis)) for axis, n in enumerate(image)]
        return [min(wanted[a], (room[a] - 1) // window.dilation[a] + 1) for a in (0, 1)]

    def near(batch: int, channels: int, filters: int, height: int, width: int) -> Sizes:
        return request.fit(
            batch=batch, in_channels=channels, out_channels=filters, height=height, width=width
        )

    def around(kernel: Pair, batch: int, channels: int, filters: int) -> Sizes:
        """An image with room for a few steps, and for a part of one that no window reaches."""
        window = window_of(request, fixed_kernel or kernel)
        (height, width), (down, across) = smallest_image(window), window.stride
        sizes = height + 3 * down - 1, width + 5 * across - 1
        return near(batch, channels * groups, filters * groups, *sizes)

    yield from case("random", near(1, 1, 1, 3, 3), (2, 2))  # small enough to check by hand
    yield from case("random", near(2, 2, 3, 4, 3))
    for kernel in KERNELS[:1] if fixed_kernel else KERNELS:
        yield from case("random", around(kernel, 2, 3, 2), kernel)
        yield from case("random", around(kernel, 3, 1, 1), kernel)  # depthwise, if there are groups
    for kind in ("large-sum", "tiny", "wide-range", "nan"):
        for channels in (4, 33):
            yield from case(kind, around((3, 3), 3, channels, 2), (3, 3))
    yield from case("strided", around(USUAL_KERNEL, 2, 3, 2))
    # The three products sum over the input channels, the output channels and the pixels.
    for kind in ("integers", "long-sum"):
        for wanted in [(1, 513, 2, 4, 5), (1, 2, 513, 4, 5), (3, 2, 2, 55, 57)]:
            yield from case(kind, near(*wanted), (3, 3))
    many = near(MANY_ROWS, 1, 1, 1, 2)
    if many["batch"] > 2**16 and work(many) < 2 * SIZES.max_work:
        yield from case("many-rows", many)
    if "batch" not in request.rules.restricted:
        yield from case("huge", near(7, 4, 1, 32, 32))
    for sizes in request.sweep():
        yield from case("sizes", sizes)
