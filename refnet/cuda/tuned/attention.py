"""Scaled dot-product attention (Vaswani et al., 2017), as its formula has it.

The plain kernels give each score and each output a thread, which reads both of its vectors from
global memory. Here both products go to the tiled kernel of `matmul.py`, and the softmax to the warp
reductions of `softmax.py`. The scores still pass through global memory, which only
`flash_attention.py` avoids.

All the leading axes, such as a batch, are folded into one axis of heads.
"""

from functools import cache

from refnet._util.dtypes import compute_type
from refnet.cuda.language import Real, cuda, math
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.arithmetic import scale
from refnet.cuda.tuned.convert import cast, cast_all
from refnet.cuda.tuned.device.layout import STREAMING_THREADS, Layout, plan_streaming
from refnet.cuda.tuned.device.masks import (
    Band,
    Mask,
    band_of,
    mask_argument,
    mask_reader,
    visible_keys,
)
from refnet.cuda.tuned.device.rows import find_row
from refnet.cuda.tuned.matmul import matmul
from refnet.cuda.tuned.softmax import softmax_backward, softmax_forward

__all__ = ["attention_backward", "attention_forward"]


def attention_forward(
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: DeviceArray | None,
    which_mask: DeviceArray | None,
) -> tuple[DeviceArray, tuple[DeviceArray]]:
    """y = weights @ v, where weights = softmax(factor * q @ kᵀ + mask) over the keys.

    With an offset, query i sees the keys up to i + offset, and with a window only the last `window`
    of those. Head h uses mask[which_mask[h]], in which False or -inf hides a key. A query that sees
    no key has weights of 0. Each group of neighbouring heads shares one head of k and v.

    q: (heads, queries, features). k: (key_heads, keys, features). v: (key_heads, keys, values).
    mask: (masks, queries or 1, keys or 1). which_mask: (heads,).
    weights: (heads, queries, keys). y: (heads, queries, values).
    """
    (heads, queries, _), keys, values = q.shape, k.shape[1], v.shape[2]
    storage = q.dtype
    q, k, v = cast_all(compute_type(storage), q, k, v)  # The scores could overflow float16.
    scores = matmul(scale(_grouped(q, k), factor), k, transpose_b=True)
    scores = scores.reshape(heads, queries, keys)

    def hide(x: DeviceArray, fill: float, add_mask: bool) -> None:
        """Set the entries of hidden keys to `fill`, in place, so that no others are rewritten."""
        plan, band = plan_streaming(_rows(x).shape, x.dtype), band_of(keys, offset, window)
        if mask is not None:
            args = (x, queries, mask_argument(mask, which_mask), add_mask, fill)
            plan.launch(_apply_mask, *args, is_boolean=mask.dtype == bool)
        if band.offset < keys - 1 or band.window < keys:
            plan.launch(_causal_mask, x, queries, band, fill)

    hide(scores, -math.inf, add_mask=True)
    weights = softmax_forward(_rows(scores)).reshape(scores.shape)
    if mask is not None or (offset or 0) < 0:  # Softmax gives NaN for a query that sees no key.
        hide(weights, 0.0, add_mask=False)
    y = matmul(_grouped(weights, k), v).reshape(heads, queries, values)
    return cast(y, storage), (weights,)


@cache
def _causal_mask(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def attention_causal_mask_kernel(
        layout: Layout, scores: Buffer, queries: int, band: Band, fill: Real
    ) -> None:
        row = find_row(layout, vec_size)
        if row.exists:
            start, stop = visible_keys(band, row.number % queries)
            for key in range(row.rank, start, 1 << row.group_bits):
                scores[row.start + key] = fill
            for key in range(stop + row.rank, row.n, 1 << row.group_bits):
                scores[row.start + key] = fill

    return attention_causal_mask_kernel


@cache
def _apply_mask(real: Real, per_thread: int, vec_size: int, is_boolean: bool) -> Kernel:
    read_mask = mask_reader(real, is_boolean)

    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def attention_apply_mask_kernel(
        layout: Layout, scores: Buffer, queries: int, mask: Mask, add_mask: bool, fill: Real
    ) -> None:
        row = find_row(layout, vec_size)
        if row.exists:
            head, query = row.number // queries, row.number % queries
            for key in range(row.rank, row.n, 1 << row.group_bits):
                term = read_mask(mask, head, query, key)
                if term == real(-math.inf):
                    scores[row.start + key] = fill
                elif add_mask and not is_boolean:
                    scores[row.start + key] += term

    return attention_apply_mask_kernel


def attention_backward(
    dy: DeviceArray,
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    weights: DeviceArray,
    factor: float,
) -> tuple[DeviceArray, ...]:
    """Back through the second product, the softmax and the first product.

    The mask needs no step of its own, because a weight of 0 gives its score a gradient of 0.

    dy: (heads, queries, values). dq, dk and dv are shaped as q, k and v.
    """
    storage = q.dtype
    dy, q, k, v = cast_all(weights.dtype, dy, q, k, v)
    dy, weights = _grouped(dy, k), _grouped(weights, k)
    dv = matmul(weights, dy, transpose_a=True)
    dweights = matmul(dy, v, transpose_b=True)
    dscores = softmax_backward(_rows(dweights), _rows(weights)).reshape(weights.shape)
    dq = scale(matmul(dscores, k), factor).reshape(q.shape)
    dk = scale(matmul(dscores, _grouped(q, k), transpose_a=True), factor)
    return cast_all(storage, dq, dk, dv)


def _grouped(x: DeviceArray, k: DeviceArray) -> DeviceArray:
    """The queries of all the heads that share a head of k, as one matrix. Nothing is copied.

    So one product serves a whole group, and the products that give dk and dv also sum over it.
    """
    (heads, queries, width), key_heads = x.shape, k.shape[0]
    return x.reshape(key_heads, heads // max(key_heads, 1) * queries, width)


def _rows(scores: DeviceArray) -> DeviceArray:
    heads, queries, keys = scores.shape
    return scores.reshape(heads * queries, keys, 1)
