import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from refnet.core.checks import Shape
from refnet.cpu.conv2d import conv2d_backward, conv2d_forward
from refnet.layers.conv2d import Conv2d
from refnet.testing.cases.request import Options
from refnet.testing.known_bugs import gives
from refnet.testing.operators.shared.convolution_inputs import CONVOLUTION
from refnet.testing.spec import (
    Benchmark,
    Docs,
    Example,
    OnnxNode,
    Outputs,
    Peers,
    Spec,
    UnsupportedNode,
)

# The benchmark's images have at most this many pixels on a side.
IMAGE_SIDE = 32


def examples(rows: int, cols: int) -> Iterator[Example]:
    options = {"in_channels": 2, "out_channels": rows, "kernel_size": 3, "padding": 1}
    yield Example("", [(2, 2, 3, min(cols, 13) // 3)], options)
    sliding = {"kernel_size": (3, 2), "stride": (2, 3), "padding": (1, 2), "dilation": (1, 2)}
    channels = {"in_channels": 2, "out_channels": 4, "groups": 2, "bias": False}
    yield Example("depthwise, strided and dilated", [(2, 2, rows + 1, 4)], {**channels, **sliding})


def parameter_count(options: Any) -> float:
    size = options.kernel_size
    taps = math.prod(size) if isinstance(size, tuple) else size * size
    return options.out_channels * options.in_channels / max(options.groups, 1) * taps


def channels_for(options: Options) -> Options:
    """Numbers of channels that suit the options, since `groups` has to divide both."""
    groups = options.get("groups")
    is_valid = isinstance(groups, int | np.integer) and groups > 1
    return {"in_channels": groups, "out_channels": groups} if is_valid else {}


# Known bugs


def convolved(layer: Conv2d, x: Any, weight: Any, bias: Any = None) -> Any:
    return conv2d_forward(x, weight, bias, *layer._options())


def with_a_flipped_kernel(layer: Conv2d, x: Any, weight: Any, bias: Any = None) -> Any:
    return convolved(layer, x, weight[:, :, ::-1, ::-1], bias)


def with_channels_last(layer: Conv2d, x: Any, weight: Any, bias: Any = None) -> Any:
    misread = weight.reshape(len(weight), *weight.shape[2:], -1).transpose(0, 3, 1, 2)
    return convolved(layer, x, misread, bias)


def with_alternating_groups(layer: Conv2d, x: Any, weight: Any, bias: Any = None) -> Any:
    in_turn = np.arange(x.shape[1]).reshape(-1, layer.groups).T.ravel()
    return convolved(layer, x[:, in_turn], weight, bias)


def without_the_bias(layer: Conv2d, x: Any, weight: Any, bias: Any = None) -> Any:
    return convolved(layer, x, weight)


def padded_with(mode: Any, layer: Conv2d, x: Any, weight: Any, bias: Any = None) -> Any:
    stride, padding, dilation, groups = layer._options()
    padded = np.pad(x, ((0, 0), (0, 0), *padding), mode)
    return conv2d_forward(padded, weight, bias, stride, ((0, 0), (0, 0)), dilation, groups)


def dx_with_a_flipped_kernel(layer: Conv2d, dy: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    has_bias = False
    return conv2d_backward(dy, x, weight[:, :, ::-1, ::-1], has_bias, *layer._options())[0]


def dweight_of(images: slice, layer: Conv2d, dy: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    has_bias = False
    return conv2d_backward(dy[images], x[images], weight, has_bias, *layer._options())[1]


KNOWN_BUGS = [
    gives("a flipped kernel: the layer is a cross-correlation.", with_a_flipped_kernel),
    gives("a weight that is read as (out, height, width, in).", with_channels_last),
    gives("groups that take turns: a group's channels are neighbours.", with_alternating_groups),
    gives("a convolution with no bias: is it left out?", without_the_bias),
    gives("padding that repeats the edge: is an index clamped?", partial(padded_with, "edge")),
    gives("padding that wraps around: is an index negative?", partial(padded_with, "wrap")),
    gives("a kernel that is flipped once too often.", dx_with_a_flipped_kernel, "d input 0"),
    *(
        gives(
            f"the {which} image alone: it should be a sum over the batch.",
            partial(dweight_of, images),
            "d weight",
        )
        for which, images in (("first", np.s_[:1]), ("last", np.s_[-1:]))
    ),
]


# Other libraries, and the benchmark


def in_torch(torch: Any, layer: Conv2d, params: dict[str, Any], x: Any) -> Any:
    sliding = layer.stride, layer.padding, layer.dilation, layer.groups
    return torch.nn.functional.conv2d(x, params["weight"], params.get("bias"), *sliding)


def to_onnx(layer: Conv2d) -> OnnxNode:
    stride, ((top, bottom), (left, right)), dilation, groups = layer._options()
    attributes = {"strides": stride, "dilations": dilation, "group": groups}
    return OnnxNode("Conv", {"pads": [top, left, bottom, right], **attributes})


def from_onnx(
    device: str,
    x: Any,
    weight: Any,
    kernel_shape: Any,
    pads: Any = (0, 0, 0, 0),
    strides: Any = (1, 1),
    auto_pad: bytes = b"NOTSET",
) -> Any:
    if auto_pad.startswith(b"SAME"):  # as much padding as gives ceil(size / stride) outputs
        needed = np.maximum(kernel_shape - np.subtract(x.shape[2:], 1) % strides - 1, 0)
        pads = [*needed // 2, *needed - needed // 2]
    if pads[:2] != pads[2:]:
        raise UnsupportedNode("unequal padding on two sides")
    layer = Conv2d(x.shape[1], len(weight), kernel_shape, strides, pads[:2], bias=False)
    layer.load_params({"weight": weight})
    return layer.on(device)(x)


def images(layer: Conv2d, shape: Shape) -> list[Shape]:
    """(channels, pixels) is cut into a batch of images. Any other shape is the input's."""
    if len(shape) != 2:
        return [shape]
    channels, pixels = shape
    width = math.gcd(pixels, IMAGE_SIDE)
    height = math.gcd(pixels // width, IMAGE_SIDE)
    return [(pixels // (height * width), channels, height, width)]


def channels_of(shape: Shape) -> int:
    return shape[-3] if len(shape) > 2 else shape[0]


def benchmark_options(shape: Shape) -> Options:
    channels = channels_of(shape)
    return {"in_channels": channels, "out_channels": channels, "kernel_size": 3, "padding": 1}


SPEC = Spec(
    name="conv2d",
    docs=Docs(
        pytorch="`nn.Conv2d`",
        caffe="`Convolution`",
        flops="2 · in / groups · taps an output, +1 with a bias",
    ),
    parameter_count=parameter_count,
    placeholder_options=channels_for,
    inputs=CONVOLUTION,
    outputs=Outputs(exact_on_integers=lambda layer: True),
    known_bugs=KNOWN_BUGS,
    examples=examples,
    peers=Peers(
        torch=in_torch,
        to_onnx=to_onnx,
        from_onnx={"Conv": from_onnx},
    ),
    benchmark=Benchmark(
        matrix_products=9,  # one for each tap of the benchmark's kernel
        options=benchmark_options,
        inputs=images,
        matrix_side=channels_of,
        shapes={"gpu": [(64, 131_072), (256, 32_768)], "cpu": [(64, 4096)]},
    ),
)
