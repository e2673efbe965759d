from functools import partial
from itertools import product
from typing import Any

import numpy as np

from refnet.layers.max_pool2d import MaxPool2d
from refnet.layers.pool2d_base import as_planes
from refnet.testing.conventions import (
    DX,
    NAN_SKIPPED,
    Amendment,
    CandidateRun,
    Convention,
    changed,
)
from refnet.testing.known_bugs import gives
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.numerics.reference import Reference
from refnet.testing.numerics.tracking.pooling import gradient_in_doubt
from refnet.testing.operators.shared import pooling
from refnet.testing.spec import Docs, Peers, Spec


def maximum_of_the_numbers(run: CandidateRun) -> Amendment | None:
    """Accept the maximum of the pixels that are not NaN."""
    is_nan = np.isnan(run.x)
    if not is_nan.any():
        return None
    skipping = run.layer(np.where(is_nan, -np.inf, run.x))
    # A window that holds only NaN has no such maximum.
    value = np.where(np.isinf(skipping), run.result(OUTPUT), skipping)
    return lambda expected: changed(expected, OUTPUT, value)


def any_split_among_ties(run: CandidateRun) -> Amendment | None:
    """Accept a gradient that moves only between tied pixels, and keeps each plane's sum."""
    if DX not in run.got:
        return None
    arrays = np.abs(np.asarray(run.dy, np.float64)), run.x, run.layer(run.x)
    dy, x, y = map(as_planes, arrays)
    movable = gradient_in_doubt(dy, x, y, *run.layer._windows(run.x.shape)).reshape(run.x.shape)
    rounding = 2 * float(np.spacing(run.precision.storage.type(1))) * movable

    def amend(expected: Reference) -> Reference:
        value, allowed = expected[DX].value, expected[DX].allowed + rounding
        moved = np.clip(run.result(DX) - value, -movable, movable)
        lost, slack = (part.sum((-2, -1), keepdims=True) for part in (moved, allowed))
        return changed(expected, DX, np.where(np.abs(lost) <= slack, value + moved, value), allowed)

    return amend


def padded_with_zeros(layer: MaxPool2d, x: np.ndarray) -> np.ndarray:
    rows, cols = layer._windows(x.shape)
    starts = [np.arange(axis.outputs) * axis.stride - axis.padding for axis in (rows, cols)]
    down, across = (
        (start < 0) | (start + axis.size > axis.pixels)
        for start, axis in zip(starts, (rows, cols), strict=True)
    )
    y: np.ndarray = layer(x)
    return np.where(down[:, None] | across, np.maximum(y, 0), y)


def whole_gradient_for_each_tie(layer: MaxPool2d, dy: Any, x: Any) -> np.ndarray:
    rows, cols = layer._windows(x.shape)
    y, dx = layer(x), np.zeros_like(x)
    for (_, out_rows, in_rows), (_, out_cols, in_cols) in product(rows.taps(), cols.taps()):
        windows, pixels = np.s_[..., out_rows, out_cols], np.s_[..., in_rows, in_cols]
        dx[pixels] += dy[windows] * (x[pixels] == y[windows])
    return dx


def last_write_wins(layer: MaxPool2d, dy: Any, x: Any) -> np.ndarray:
    rows, cols = layer._windows(x.shape)
    i, j = np.divmod(layer.forward(x)[1].argmax.astype(int), cols.size)
    plane, out_row, out_col = np.indices(i.shape)
    in_row = out_row * rows.stride - rows.padding + i
    in_col = out_col * cols.stride - cols.padding + j
    dx = np.zeros_like(as_planes(x))
    dx[plane, in_row, in_col] = as_planes(dy)
    return dx.reshape(x.shape)


def in_torch(torch: Any, layer: MaxPool2d, params: dict[str, Any], x: Any) -> Any:
    windows = layer.kernel_size, layer.stride, layer.padding
    return torch.nn.functional.max_pool2d(x, *windows, ceil_mode=layer.ceil_mode)


SPEC = Spec(
    name="max_pool2d",
    docs=Docs(pytorch="`nn.MaxPool2d`", caffe="`Pooling`, with `ceil_mode`", flops="1 a tap"),
    inputs=pooling.pooling_inputs("negative", "offset", "ties", "masked", "masked-row"),
    conventions=[
        NAN_SKIPPED._replace(amendment=maximum_of_the_numbers, all_or_none_of="nan"),
        Convention("tied pixels", "the first of tied pixels does not win", any_split_among_ties),
    ],
    known_bugs=[
        gives("padding with zeros: the padding must never win.", padded_with_zeros),
        gives(
            "a running maximum that starts at 0, and not at -inf.",
            lambda layer, x: np.maximum(layer(x), 0),
        ),
        gives("every tie taking the whole gradient.", whole_gradient_for_each_tie, tensor=DX),
        gives(
            "one gradient replacing another where windows overlap: they should add up.",
            last_write_wins,
            tensor=DX,
        ),
    ],
    examples=pooling.pooling_examples,
    peers=Peers(
        torch=in_torch,
        to_onnx=partial(pooling.to_onnx, "MaxPool"),
        from_onnx={
            "MaxPool": partial(pooling.from_onnx, MaxPool2d),
            "GlobalMaxPool": lambda device, x: pooling.from_onnx(MaxPool2d, device, x, x.shape[2:]),
        },
    ),
    benchmark=pooling.BENCHMARK,
)
