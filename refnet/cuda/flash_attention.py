"""Attention that never stores its scores: FlashAttention with tiles of one query and one key.

This is the algorithm without the tuning. The layer runs `attention.py` on the plain kernels.
"""

import math

from numba import cuda
from numpy import float64

from refnet.cuda.attention import score_of
from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.masks import Mask, as_mask, mask_term
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["flash_attention_backward", "flash_attention_forward"]

Inputs = tuple[Array, Array, Array, float, Mask]  # q, k, v, the factor and the mask


def flash_attention_forward(
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: DeviceArray | None,
    which_mask: DeviceArray | None,
) -> tuple[DeviceArray, tuple[DeviceArray, DeviceArray]]:
    heads, queries, _ = q.shape
    inputs = q, k, v, factor, as_mask(q, k, offset, window, mask, which_mask)
    y = empty((heads, queries, v.shape[2]), q.dtype)
    lse, residue = empty((heads, queries), q.dtype), empty((heads, queries), q.dtype)
    blocks, threads = cover(queries, heads)
    launch(flash_attention_forward_kernel)[blocks, threads](inputs, y, lse, residue)
    return y, (lse, residue)


@cuda.jit
def flash_attention_forward_kernel(inputs: Inputs, y: Array, lse: Array, residue: Array) -> None:
    """One thread computes one query's row of y, in a single pass over the keys."""
    q, k, v, factor, mask = inputs
    (heads, queries, values), keys = y.shape, k.shape[1]
    query, head = cuda.grid(2)
    if head < heads and query < queries:
        key_head, my_y = head // (heads // len(k)), y[head, query]
        my_y[:] = 0
        row_max, sum_exp, sees_a_key = -math.inf, float64(0), False
        for key in range(keys):
            sees_a_key |= mask_term(mask, head, query, key, keys) != -math.inf
            score = score_of(q, k, factor, mask, head, query, key)
            if score != -math.inf:
                # Online softmax: when the maximum rises, what has been summed is rescaled to match.
                new_max = max(row_max, score)
                rescale, row_max = math.exp(row_max - new_max), new_max
                weight = math.exp(score - row_max)
                sum_exp = rescale * sum_exp + weight
                for j in range(values):
                    my_y[j] = rescale * my_y[j] + weight * v[key_head, key, j]

        if not sees_a_key:
            lse[head, query], residue[head, query] = -math.inf, 0
            return
        if sum_exp == 0:  # All its scores are -inf: an overflow.
            sum_exp = float64(math.nan)
        for j in range(values):
            my_y[j] /= sum_exp
        lse[head, query] = row_max + math.log(sum_exp)
        residue[head, query] = math.log(sum_exp) - (lse[head, query] - row_max)


def flash_attention_backward(
    dy: DeviceArray,
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    y: DeviceArray,
    lse: DeviceArray,
    residue: DeviceArray,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: DeviceArray | None,
    which_mask: DeviceArray | None,
) -> tuple[DeviceArray, ...]:
    inputs = q, k, v, factor, as_mask(q, k, offset, window, mask, which_mask)
    dq, dk, dv = empty_like(q), empty_like(k), empty_like(v)
    blocks, threads = cover(q.shape[1], len(q))
    launch(flash_attention_dq_kernel)[blocks, threads](dy, inputs, (y, lse, residue), dq)
    blocks, threads = cover(k.shape[1], len(k))
    launch(flash_attention_dk_dv_kernel)[blocks, threads](dy, inputs, (y, lse, residue), dk, dv)
    return dq, dk, dv


@cuda.jit
def flash_attention_dq_kernel(
    dy: Array, inputs: Inputs, outputs: tuple[Array, ...], dq: Array
) -> None:
    """One thread computes one query's row of dq, from all the keys."""
    _, k, _, factor, _ = inputs
    heads, queries, features = dq.shape
    query, head = cuda.grid(2)
    if head < heads and query < queries:
        key_head = head // (heads // len(k))
        dq[head, query, :] = 0
        for key in range(k.shape[1]):
            _, dscore = _weight_and_dscore(dy, inputs, outputs, head, query, key)
            for j in range(features):
                dq[head, query, j] += factor * dscore * k[key_head, key, j]


@cuda.jit
def flash_attention_dk_dv_kernel(
    dy: Array, inputs: Inputs, outputs: tuple[Array, ...], dk: Array, dv: Array
) -> None:
    """One thread computes one key's rows of dk and dv, from all the queries that share it."""
    q, _, _, factor, _ = inputs
    key, key_head = cuda.grid(2)
    if key_head < dk.shape[0] and key < dk.shape[1]:
        group = len(q) // len(dk)
        dk[key_head, key, :] = 0
        dv[key_head, key, :] = 0
        for head in range(key_head * group, (key_head + 1) * group):
            for query in range(q.shape[1]):
                weight, dscore = _weight_and_dscore(dy, inputs, outputs, head, query, key)
                for j in range(dk.shape[2]):
                    dk[key_head, key, j] += factor * dscore * q[head, query, j]
                for j in range(dv.shape[2]):
                    dv[key_head, key, j] += weight * dy[head, query, j]


@cuda.jit(device=True)
def _weight_and_dscore(
    dy: Array, inputs: Inputs, outputs: tuple[Array, ...], head: int, query: int, key: int
) -> tuple[float, float]:
    """One weight, computed again from lse, and the gradient of its score."""
    (q, k, v, factor, mask), (y, lse, residue) = inputs, outputs
    score = score_of(q, k, factor, mask, head, query, key)
    if score == -math.inf:
        return 0.0, 0.0
    weight = math.exp(score - lse[head, query] - residue[head, query])
    key_head = head // (len(q) // len(k))
    dweight, dot = float64(0), float64(0)
    for j in range(v.shape[2]):
        dweight += dy[head, query, j] * v[key_head, key, j]
        dot += dy[head, query, j] * y[head, query, j]
    return weight, weight * (dweight - dot)
