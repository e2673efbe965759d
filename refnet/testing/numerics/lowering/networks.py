"""Normalisation, attention and losses, in the stable forms that good kernels use."""

import math
from functools import partial
from typing import Any

import numpy as np

from refnet.testing.numerics.lowering.reductions import softmax
from refnet.testing.numerics.lowering.table import RULES, lowers
from refnet.testing.numerics.tracking.duck_array import plain


def _standardized(x: Any, axes: Any, eps: float) -> Any:
    centered = x - np.mean(x, tuple(axes), keepdims=True)
    return centered / np.sqrt(np.mean(np.square(centered), tuple(axes), keepdims=True) + eps)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Any, *vectors: Any) -> list[Any]:
    return [v if v is None else v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors]


@lowers("layer_norm")
def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float, cudnn: bool) -> Any:
    return _affine(_standardized(x, range(-len(shape), 0), eps), weight, bias)


@lowers("rms_norm")
def _rms_norm(x: Any, shape: list[int], weight: Any, eps: float) -> Any:
    mean_square = np.mean(np.square(x), tuple(range(-len(shape), 0)), keepdims=True)
    return _affine(x / np.sqrt(mean_square + eps), weight, None)


@lowers("group_norm")
def _group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float, cudnn: bool) -> Any:
    y = _standardized(x.reshape(len(x), groups, -1), [-1], eps).reshape(x.shape)
    return _affine(y, *_by_channel(x, weight, bias))


def _channel_norm(batch_axes: list[int], x: Any, *args: Any) -> Any:
    *vectors, from_the_input, _, eps, _ = args
    weight, bias, mean, variance = _by_channel(x, *vectors)
    if from_the_input:
        return _affine(_standardized(x, [*batch_axes, *range(2, x.ndim)], eps), weight, bias)
    # In inference, kernels fold the statistics into one scale and one shift for each channel.
    scale = _affine(1 / np.sqrt(variance + eps), weight, None)
    return x * scale + _affine(-mean * scale, None, bias)


RULES |= {"batch_norm": partial(_channel_norm, [0]), "instance_norm": partial(_channel_norm, [])}


@lowers("scaled_dot_product_attention")
def _attention(
    q: Any, k: Any, v: Any, mask: Any, dropout: float, is_causal: bool, scale: Any, enable_gqa: bool
) -> Any:
    if enable_gqa:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = (q @ k.mT) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    if mask is None:
        return softmax(scores, -1) @ v
    scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    # A query that may see no key gets zeros.
    is_blind = np.all(plain(scores) == -np.inf, -1, keepdims=True)
    return np.where(is_blind, 0, softmax(np.where(is_blind, 0, scores), -1)) @ v


def _loss(losses: Any, reduction: int) -> Any:
    """ATen numbers the reductions "none", "mean" and "sum" from 0."""
    return (np.copy, np.mean, np.sum)[reduction](losses)


@lowers("nll_loss_nd")
def _negative_log_likelihood(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    counts, axis = plain(target) != ignored, min(1, x.ndim - 1)
    target = np.where(counts, plain(target), 0)
    losses = -np.squeeze(np.take_along_axis(x, np.expand_dims(target, axis), axis), axis)
    if weight is not None:
        weight = np.where(counts, weight[target], 0)
    losses = np.where(counts, _affine(losses, weight, None), 0)
    if reduction == 1:
        return np.sum(losses) / np.sum(counts if weight is None else weight)
    return _loss(losses, reduction)


@lowers("huber_loss")
def _huber(x: Any, target: Any, reduction: int, delta: float) -> Any:
    gap = x - target
    losses = np.where(abs(gap) < delta, np.square(gap) / 2, delta * (abs(gap) - delta / 2))
    return _loss(losses, reduction)


@lowers("smooth_l1_loss")
def _smooth_l1(x: Any, target: Any, reduction: int, beta: float) -> Any:
    return _huber(x, target, reduction, beta) / beta if beta else _loss(abs(x - target), reduction)


RULES["mse_loss"] = lambda x, target, reduction: _loss(np.square(x - target), reduction)
