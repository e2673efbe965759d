"""Scaled dot-product attention."""

from functools import cache

from refnet._dtypes import compute_type
from refnet.cuda.arithmetic import scale
from refnet.cuda.matmul import matmul
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.runtime.convert import cast, cast_all
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.layout import STREAMING_THREADS, Layout, plan_streaming
from refnet.cuda.runtime.rows import find_row
from refnet.cuda.softmax import softmax_backward, softmax_forward

__all__ = ["attention_backward", "attention_forward"]


def attention_forward(
    q: DeviceArray, k: DeviceArray, v: DeviceArray, factor: float, offset: int | None
) -> tuple[DeviceArray, tuple[DeviceArray]]:
    """y = weights @ v, where weights = softmax(factor * q @ kᵀ) over the keys.

    With an offset, query i sees the keys up to i + offset, and the others get no weight at all.

    q: (batch, queries, features). k: (batch, keys, features). v: (batch, keys, values).
    weights: (batch, queries, keys). y: (batch, queries, values).
    """
    storage = q.dtype
    q, k, v = cast_all(compute_type(storage), q, k, v)  # scores would overflow float16
    scores = matmul(scale(q, factor), k, transpose_b=True)
    if offset is not None:
        scores = _mask(scores, offset)
    weights = softmax_forward(_rows(scores)).reshape(scores.shape)
    return cast(matmul(weights, v), storage), (weights,)


def _mask(scores: DeviceArray, offset: int) -> DeviceArray:
    """In place, so that nothing is read and only the masked scores are written."""
    _, queries, keys = scores.shape
    if offset < keys - 1:
        plan_streaming(_rows(scores).shape, scores.dtype).launch(_hide, scores, queries, offset)
    return scores


@cache
def _hide(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def kernel(layout: Layout, scores: Buffer, queries: int, offset: int) -> None:
        row = find_row(layout, pack)
        if row.exists:
            query = row.number % queries
            for key in range(query + offset + 1 + row.member, row.n, 1 << row.team_bits):
                scores[row.start + key] = real(-math.inf)

    return kernel


def attention_backward(
    dy: DeviceArray,
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    weights: DeviceArray,
    factor: float,
) -> tuple[DeviceArray, ...]:
    """Back through the second product, the softmax and the first. No weight means no gradient.

    dy: (batch, queries, values). dq, dk and dv are shaped as q, k and v.
    """
    storage = q.dtype
    dy, q, k, v = cast_all(weights.dtype, dy, q, k, v)
    dv = matmul(weights, dy, transpose_a=True)
    dweights = matmul(dy, v, transpose_b=True)
    dscores = softmax_backward(_rows(dweights), _rows(weights)).reshape(weights.shape)
    dq = scale(matmul(dscores, k), factor)
    dk = scale(matmul(dscores, q, transpose_a=True), factor)
    return cast_all(storage, dq, dk, dv)


def _rows(scores: DeviceArray) -> DeviceArray:
    batch, queries, keys = scores.shape
    return scores.reshape(batch * queries, keys, 1)
