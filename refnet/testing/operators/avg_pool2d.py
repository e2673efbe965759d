from functools import partial
from typing import Any

import numpy as np

from refnet.layers.avg_pool2d import AvgPool2d
from refnet.testing.known_bugs import gives, other_options
from refnet.testing.operators.shared import pooling
from refnet.testing.spec import Docs, Peers, Spec


def divided_by_the_whole_window(layer: AvgPool2d, x: np.ndarray) -> np.ndarray:
    rows, cols = layer._windows(x.shape)
    # Pad with zeros until every window fits, so that each is divided by its whole area.
    margins = [(axis.padding, axis.padding + axis.stride) for axis in (rows, cols)]
    padded = np.pad(x, [(0, 0), (0, 0), *margins])
    return AvgPool2d(layer.kernel_size, layer.stride)(padded)[..., : rows.outputs, : cols.outputs]


def in_torch(torch: Any, layer: AvgPool2d, params: dict[str, Any], x: Any) -> Any:
    windows = layer.kernel_size, layer.stride, layer.padding
    return torch.nn.functional.avg_pool2d(x, *windows, layer.ceil_mode, layer.count_include_pad)


SPEC = Spec(
    name="avg_pool2d",
    docs=Docs(pytorch="`nn.AvgPool2d`", caffe="`Pooling`, with `ceil_mode`", flops="1 a tap"),
    inputs=pooling.pooling_inputs("one-hot", "constant", "large-sum"),
    known_bugs=[
        *other_options("count_include_pad", False, True),
        gives(
            "dividing by the whole window, even where ceil_mode takes it beyond the padding.",
            divided_by_the_whole_window,
        ),
    ],
    examples=partial(pooling.pooling_examples, count_include_pad=False),
    peers=Peers(
        torch=in_torch,
        to_onnx=lambda layer: pooling.to_onnx(
            "AveragePool", layer, count_include_pad=int(layer.count_include_pad)
        ),
        from_onnx={
            "AveragePool": partial(pooling.from_onnx, AvgPool2d, count_include_pad=False),
            "GlobalAveragePool": lambda device, x: pooling.from_onnx(
                AvgPool2d, device, x, x.shape[2:]
            ),
        },
    ),
    benchmark=pooling.BENCHMARK,
)
