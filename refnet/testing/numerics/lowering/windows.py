"""Convolution and pooling in any number of dimensions, each as a gather and then a reduction."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from refnet.testing.numerics.lowering.table import RULES, lowers


def _taps(out_shape: Any, *settings: Sequence[int], transposed: bool = False) -> list[np.ndarray]:
    """For each axis, the position in the input that each tap reads for each output.

    The settings are the kernel's size, the stride, the padding and the dilation.
    """
    taps = []
    per_axis = (np.broadcast_to(setting, len(out_shape)) for setting in settings)
    for n, size, stride, padding, dilation in zip(out_shape, *per_axis, strict=True):
        offsets = np.arange(size)[:, None] * dilation - padding
        if transposed:
            position, remainder = np.divmod(np.arange(n) - offsets, stride)
            taps.append(np.where(remainder == 0, position, -1))
        else:
            taps.append(np.arange(n) * stride + offsets)
    return taps


def _sources(shape: Sequence[int], taps: list[np.ndarray]) -> np.ndarray:
    """The flat position for each tap and each output, over all axes. It is -1 in the padding."""
    sources = np.zeros((1, 1), int)
    for n, tap in zip(shape[-len(taps) :], taps, strict=True):
        outer, inner = sources[:, None, :, None], tap[:, None, :]
        sources = np.where((outer >= 0) & (inner >= 0) & (inner < n), outer * n + inner, -1)
        sources = sources.reshape(len(outer) * len(inner), -1)
    return sources


def _patches(x: Any, dims: int, sources: np.ndarray) -> Any:
    """im2col: the last `dims` axes become taps × outputs, with 0 for the padding."""

    def gather(array: np.ndarray) -> np.ndarray:
        patches = np.take(array.reshape(*array.shape[:-dims], -1), sources, -1)
        patches[..., sources < 0] = 0
        return patches

    return x.moved(gather)


@lowers("convolution")
def _convolution(x: Any, weight: Any, bias: Any, *settings: Any, out_shape: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = settings
    kernel, (batch, channels, *outputs) = weight.shape[2:], out_shape
    taps = _taps(outputs, kernel, stride, padding, dilation, transposed=transposed)
    patches = _patches(x, len(kernel), _sources(x.shape, taps))
    if transposed:  # its weights have the input's channels first
        weight = np.swapaxes(weight.reshape(groups, -1, *weight.shape[1:]), 1, 2)
    weight = weight.reshape(groups, channels // groups, -1)
    y = (weight @ patches.reshape(batch, groups, -1, math.prod(outputs))).reshape(out_shape)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(kernel))


def _max_pool(dims: int, with_indices: bool, x: Any, *settings: Any, out_shape: Any) -> Any:
    kernel, stride, padding, dilation, _ = settings
    sources = _sources(
        x.shape, _taps(out_shape[-dims:], kernel, stride or kernel, padding, dilation)
    )
    return _largest(x, dims, sources, with_indices)


def _largest(x: Any, dims: int, sources: np.ndarray, with_indices: bool) -> Any:
    patches = np.where(sources < 0, -np.inf, _patches(x, dims, sources))
    if not with_indices:
        return np.max(patches, -2)
    return np.max(patches, -2), sources[np.argmax(patches, -2), np.arange(sources.shape[1])]


def _average_pool(dims: int, x: Any, *settings: Any, out_shape: Any) -> Any:
    kernel, stride, padding, _, count_padding, divisor = settings
    taps = _taps(out_shape[-dims:], kernel, stride or kernel, padding, [1])
    sources = counted = _sources(x.shape, taps)
    if count_padding:  # but not the part of a window that ceil_mode lets hang over the padding
        widths = np.broadcast_to(padding, dims)
        counted = _sources(x.shape[-dims:] + 2 * widths, list(map(np.add, taps, widths)))
    return np.sum(_patches(x, dims, sources), -2) / (divisor or np.sum(counted >= 0, 0))


def _adaptive_sources(shape: Sequence[int], outputs: Sequence[int]) -> np.ndarray:
    """Window i of m, over n elements, is from floor(i n / m) up to ceil((i + 1) n / m)."""
    taps = []
    for n, m in zip(shape[-len(outputs) :], outputs, strict=True):
        starts, ends = np.arange(m) * n // m, -(-np.arange(1, m + 1) * n // m)
        tap = starts + np.arange(np.max(ends - starts))[:, None]
        taps.append(np.where(tap < ends, tap, -1))
    return _sources(shape, taps)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(x: Any, outputs: list[int]) -> Any:
    sources = _adaptive_sources(x.shape, outputs)
    return np.sum(_patches(x, len(outputs), sources), -2) / np.sum(sources >= 0, 0)


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(x: Any, outputs: list[int]) -> Any:
    return _largest(x, len(outputs), _adaptive_sources(x.shape, outputs), with_indices=True)


for n in (1, 2, 3):
    RULES[f"max_pool{n}d"] = partial(_max_pool, n, False)
    RULES[f"max_pool{n}d_with_indices"] = partial(_max_pool, n, True)
for n in (2, 3):  # PyTorch takes one dimension as two
    RULES[f"avg_pool{n}d"] = partial(_average_pool, n)
