"""What max and average pooling share: inputs, examples, the benchmark and ONNX's nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from refnet.core.registry import create
from refnet.layers.pool2d_base import Pool2d
from refnet.testing.cases.patterns import MANY_ROWS
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs, distinct
from refnet.testing.cases.sweep import LONG_WORK, with_room
from refnet.testing.operators.shared.images import IMAGES, as_images
from refnet.testing.sizes import LARGEST_TESTED, Rule
from refnet.testing.spec import Benchmark, Example, OnnxNode, UnsupportedNode

KERNEL_SIZE = 2  # unless the options give one. A candidate could not tell it from its arguments.
OTHER_POOLING = "pooling in three dimensions, or with dilation"

BENCHMARK = Benchmark(
    variants={"": {"kernel_size": 3, "stride": 2, "padding": 1}},  # as in a ResNet
    options=lambda shape: {"kernel_size": 2},
    inputs=lambda layer, shape: [as_images(shape)],
    backward_reads_input=lambda layer: False,
    shapes={"cpu": [(64, 56 * 56)]},  # ONNX's reference loops over the windows in Python.
)


def _smallest_image(request: CaseRequest) -> Sequence[int]:
    layer = create(request.layer, **{"kernel_size": KERNEL_SIZE, **request.options})
    assert isinstance(layer, Pool2d)
    return layer._smallest_image()


def _room_for_a_window(request: CaseRequest) -> dict[str, Rule]:
    height, width = (range(n, LARGEST_TESTED) for n in _smallest_image(request))
    return {"height": height, "width": width}


def _every_remainder(request: CaseRequest) -> Iterator[CaseInputs]:
    """The size modulo the stride decides whether a last window is added, cut short or dropped."""
    height, width = _smallest_image(request)
    wanted = ({"batch": 1, "height": height + n, "width": width + n + 1} for n in range(12))
    yield from request.draw("random", *wanted)
    # If the user limits the batch, the channels have to make the many planes.
    if "batch" in request.rules.restricted:
        many = with_room(request, {"batch": 1, "channels": MANY_ROWS}, LONG_WORK / 2)
        yield from request.draw("many-rows", *distinct([many]))


def pooling_inputs(*kinds: str) -> Inputs:
    return IMAGES._replace(
        kinds=("padding", "nan", *kinds),
        without=["long-sum"],
        rules=_room_for_a_window,
        extra=_every_remainder,
        finish=lambda request, case: [case._replace(options={"kernel_size": KERNEL_SIZE})],
    )


def pooling_examples(rows: int, cols: int, **options: Any) -> Iterator[Example]:
    overlapping = {"kernel_size": 3, "stride": 2, "padding": 1}
    yield Example("overlapping", [(1, 2, rows, cols // 2)], overlapping)
    uneven = {"kernel_size": (2, 3), "stride": (3, 2), "padding": (0, 1), "ceil_mode": True}
    yield Example("ceil mode", [(2, 2, rows + 1, 4)], uneven | options)


def to_onnx(operator: str, layer: Pool2d, **attributes: int) -> OnnxNode:
    windows = {"kernel_shape": layer.kernel_size, "strides": layer.stride}
    windows |= {"pads": (*layer.padding, *layer.padding)}  # type: ignore[dict-item]
    return OnnxNode(operator, {**windows, "ceil_mode": int(layer.ceil_mode), **attributes})


def from_onnx(
    pool: type[Pool2d],
    device: str,
    x: Any,
    kernel_shape: Any,
    strides: Any = None,
    pads: Any = None,
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    dilations: Any = (),
    storage_order: int = 0,  # of the indices, which are the node's second output
    **options: Any,
) -> Any:
    axes = len(kernel_shape)
    if axes > 2 or set(dilations) - {1}:
        raise UnsupportedNode(OTHER_POOLING)
    strides, (before, after) = strides or [1] * axes, np.reshape(pads or [0] * 2 * axes, (2, axes))
    if auto_pad.startswith(b"SAME"):  # as much padding as gives ceil(size / stride) outputs
        needed = np.maximum(kernel_shape - np.subtract(x.shape[2:], 1) % strides - 1, 0)
        before, after = (needed // 2, needed - needed // 2)[:: 1 if b"UPPER" in auto_pad else -1]
    # refnet pads both sides alike. So pad both by the larger amount, and later drop the extra
    # windows.
    padding = np.maximum(before, after)
    if ((padding - before) % strides).any() or ((padding - after) % strides).any():
        raise UnsupportedNode("unequal padding on two sides")
    if (2 * padding > kernel_shape).any():
        raise UnsupportedNode("padding of more than half a window, which PyTorch refuses too")

    one = [1] * (2 - axes)  # A sequence is an image of height 1.
    sizes = [*one, *kernel_shape], [*one, *strides], [*[0] * len(one), *padding]
    layer = pool(*sizes, ceil_mode=bool(ceil_mode), **options)
    y = np.asarray(layer.on(device)(x.reshape(*x.shape[:2], *one, *x.shape[2:])))
    y = y.reshape(*x.shape[:2], *y.shape[-axes:])
    starts, stops = (padding - before) // strides, y.shape[2:] - (padding - after) // strides
    return y[:, :, *map(slice, starts, stops)].astype(x.dtype)
