"""Attention with FlashAttention's arithmetic. Each keyword is a place where a fault goes in."""

import numpy as np

F = np.float32


def flash(
    causal=False,
    to_the_end=False,
    fill=-np.inf,
    start=-3e38,
    new_max=np.maximum,
    scores=lambda q, k, scale, stored: q @ k.mT * scale,
    tile=128,
):
    """(forward, backward). The forward pass can also return the log-sum-exp."""

    def masked_scores(q, k, first_key, keys, stored):
        s = scores(q, k, F(q.shape[-1] ** -0.5), stored)
        offset = keys - q.shape[-2] if to_the_end else 0
        hidden = first_key + np.arange(k.shape[-2]) > np.arange(q.shape[-2])[:, None] + offset
        return np.where(causal & hidden, F(fill), s)

    def forward(q, k, v, with_lse=False):
        dtype, (q, k, v), keys = q.dtype, map(F, (q, k, v)), k.shape[-2]
        stored = storing(dtype)
        row_max = np.full((*q.shape[:-1], 1), start, F)
        row_sum, y = np.zeros_like(row_max), np.zeros((*q.shape[:-1], v.shape[-1]), F)
        for first in range(0, keys, tile):
            part = np.s_[..., first : first + tile, :]
            s = masked_scores(q, k[part], first, keys, stored)
            tile_max = s.max(-1, keepdims=True)
            raised = (new_max if first else np.maximum)(row_max, tile_max)
            p, rescale = np.exp(s - raised), np.exp(row_max - raised)
            row_sum = row_sum * rescale + p.sum(-1, keepdims=True)
            y, row_max = y * rescale + stored(p) @ v[part], raised
        y = np.where(row_sum == 0, F(0), y / row_sum).astype(dtype)
        return (y, (row_max + np.log(row_sum))[..., 0]) if with_lse else y

    def backward(dy, q, k, v):
        y, lse = forward(q, k, v, with_lse=True)
        dtype, (dy, q, k, v), scale = q.dtype, map(F, (dy, q, k, v)), F(q.shape[-1] ** -0.5)
        stored = storing(dtype)
        s = masked_scores(q, k, 0, k.shape[-2], stored)
        p = np.where(np.isinf(s), F(0), np.exp(s - lse[..., None]))
        ds = stored(p * (dy @ v.mT - (dy * F(y)).sum(-1, keepdims=True)))
        gradients = ds @ k * scale, ds.mT @ q * scale, stored(p).mT @ dy
        return tuple(gradient.astype(dtype) for gradient in gradients)

    return forward, backward


def storing(dtype):
    return lambda x: x.astype(dtype).astype(F)


def truncated(x, dtype):
    """float32 with the bits cleared that a 16-bit type has no room for."""
    lost = 16 if np.dtype(dtype).name == "bfloat16" else 13
    return (np.ascontiguousarray(x, F).view(np.uint32) >> lost << lost).view(F).astype(dtype)
