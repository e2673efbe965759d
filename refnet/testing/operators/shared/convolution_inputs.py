"""The convolution's inputs. A candidate reads the channels and the kernel's size from the weight.

It cannot see the stride, padding, dilation and groups there, so those stay as the options say.
"""

import math
from collections.abc import Iterator
from typing import Any

from refnet.layers.conv2d import Conv2d
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.operators.shared.products import (
    EXACT_KINDS,
    PRODUCT_KINDS,
    product_work,
    with_weight,
)
from refnet.testing.sizes import LARGEST_TESTED, Rule, Sizes

KERNELS = [(1, 1), (2, 2), (3, 3), (1, 3), (3, 1), (5, 4), (7, 7), (11, 11)]
USUAL_KERNEL = (3, 2)  # neither square nor symmetric about a tap


def _work(sizes: Sizes, budget: float) -> float:
    batch, channels, height, width, filters = sizes.values()
    return product_work(filters, channels * math.prod(USUAL_KERNEL), batch * height * width)


def _window(request: CaseRequest, kernel_size: Any) -> Conv2d:
    """A layer of one channel, which reads the options that say how the window slides."""
    options = {name: request.option(name) for name in ("stride", "padding", "dilation")}
    return Conv2d(1, 1, request.option("kernel_size") or kernel_size, **options, weight_init=0.0)


def _smallest_image(window: Conv2d) -> list[int]:
    return [max(1, window._span(axis) - sum(window._padding_of(axis))) for axis in (0, 1)]


def _size_rules(request: CaseRequest) -> dict[str, Rule]:
    groups = request.option("groups")
    multiples = range(groups, groups * LARGEST_TESTED, groups)
    height, width = (range(n, n + LARGEST_TESTED) for n in _smallest_image(_window(request, 1)))
    return {"in_channels": multiples, "out_channels": multiples, "height": height, "width": width}


def _kernels_and_products(request: CaseRequest) -> Iterator[CaseInputs]:
    def around(kind: str, kernel: Any, channels: int, filters: int) -> Iterator[CaseInputs]:
        """An image with room for a few steps, and for a part of one that no window reaches."""
        window, groups = _window(request, kernel), request.option("groups")
        (height, width), (down, across) = _smallest_image(window), window.stride
        wanted = {"batch": 3, "in_channels": channels * groups, "out_channels": filters * groups}
        wanted |= {"height": height + 3 * down - 1, "width": width + 5 * across - 1}
        for case in request.draw(kind, wanted, key=kernel):
            yield case._replace(options={"kernel_size": kernel})

    for kernel in KERNELS[:1] if request.option("kernel_size") else KERNELS:
        yield from around("random", kernel, 3, 2)
        yield from around("random", kernel, 1, 1)  # depthwise, if there are groups
    for kind in PRODUCT_KINDS:
        for channels in (4, 33):
            yield from around(kind, (3, 3), channels, 2)
    # The three products sum over the input channels, the output channels and the pixels.
    sums = {"in_channels": 513}, {"out_channels": 513}, {"batch": 3, "height": 55, "width": 57}
    for kind in EXACT_KINDS:
        for case in request.draw(kind, *sums):
            yield case._replace(dy=1.0 if kind == "long-sum" else None)


def _with_a_kernel(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """As much of the wanted kernel as fits in the padded image."""
    batch, channels, *image, filters = case.sizes.values()
    window = _window(request, case.options.get("kernel_size", USUAL_KERNEL))
    room = [n + sum(window._padding_of(axis)) for axis, n in enumerate(image)]
    kernel = tuple(
        min(window.kernel_size[a], (room[a] - 1) // window.dilation[a] + 1) for a in (0, 1)
    )
    places = _window(request, kernel).output_shape((batch, 1, *image))
    request.check_fits(case.kind, channels, *kernel, *places)  # the patches
    request.check_fits(
        case.kind, *(shape := (filters, channels // request.option("groups"), *kernel))
    )
    yield with_weight(case, shape)._replace(options={"kernel_size": kernel})


CONVOLUTION = Inputs(
    "batch in_channels height width",
    largest={"batch": 257, "in_channels": 513, "out_channels": 513, "height": 257, "width": 257},
    usual={"batch": 2},
    widths=["width", "height", "in_channels", "out_channels"],
    options={"in_channels": "in_channels", "out_channels": "out_channels"},
    rules=_size_rules,
    work=_work,
    extra=_kernels_and_products,
    finish=_with_a_kernel,
)
