"""FlashAttention-2 (Dao, 2023): attention that never holds more than one tile of its scores.

A block takes 64 queries, and each of its four warps 16 of them. Tiles of k and v pass through
shared memory. The scores go from one product on tensor cores to the next without leaving the
registers. A name that starts with `my_` holds a lane's fragment of what its warp works on, in which
[r, c] is the element at row_of(r) and column_of(c). A lane has a part of two rows.
"""

from functools import cache

from numpy import float16, float32, nan

from refnet.compiler.notices import slow_to_compile
from refnet.cuda.language import DeviceFunction, Real, cuda, unrolled
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.layout import STREAMING_THREADS, Layout, plan_streaming
from refnet.cuda.tuned.device.masks import Mask, attending_queries, visible_keys
from refnet.cuda.tuned.device.reduce import group_sum
from refnet.cuda.tuned.device.rows import find_row, load_row, write_scalar
from refnet.cuda.tuned.device.score_tiles import (
    BACKWARD_STEPS,
    LOWEST,
    THREADS,
    TILE,
    WARP_ROWS,
    Problem,
    add_rows,
    copy_rows,
    exp,
    find_tile,
    finish_copies,
    launch_tiles,
    matrix_of,
    max_across_lanes,
    problem_of,
    read_statistics,
    scale_and_mask,
    scale_row,
    sees_a_key,
    sum_across_lanes,
    times_transposed,
    write_statistics,
)
from refnet.cuda.tuned.device.tensor_cores import (
    clear,
    column_of,
    fragment_shape,
    multiply,
    round_fragment,
    row_of,
    store_fragment,
)

__all__ = ["flash_attention_backward", "flash_attention_forward"]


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
    """The y of `attention_forward`, from one tile of scores at a time (Algorithm 1 of the paper).

    In place of the weights it gives each query's log-sum-exp, from which they follow as
    exp(scores - lse). It is -inf for a query that sees no key. If all of a query's scores are huge,
    as under a mask of -1e9, rounding takes the sum's logarithm out of lse. So `residue` keeps
    that addition's rounding error, as Kahan's compensated summation does.

    lse, residue: (heads, queries). The other arrays are those of `attention_forward`.
    """
    heads, queries, _ = q.shape
    y, lse = empty((heads, queries, v.shape[2]), q.dtype), empty((heads, queries), float32)
    residue = empty((heads, queries), float16)  # A rounding error needs few digits.
    problem = problem_of(q, v, factor, offset, window)
    launch_tiles(_forward, q, problem, mask, which_mask, q, k, v, y, lse, residue)
    return y, (lse, residue)


@cache
def _forward(width: int, read_mask: DeviceFunction) -> Kernel:
    """Rows of q, k and v are padded with zeros to `width`. The line numbers are Algorithm 1's."""
    rows_shape, scores_shape = fragment_shape(WARP_ROWS, width), fragment_shape(WARP_ROWS, TILE)

    @slow_to_compile("flash attention")
    @cuda.jit(launch_bounds=THREADS)
    def flash_attention_forward_kernel(
        problem: Problem,
        mask: Mask,
        q: Buffer,
        k: Buffer,
        v: Buffer,
        y: Buffer,
        lse: Buffer,
        residue: Buffer,
    ) -> None:
        queries, keys, features, values, group, _, band = problem
        q_tile = cuda.shared.array((TILE, width), q.dtype, alignment=16)
        k_tile = cuda.shared.array((TILE, width), q.dtype, alignment=16)
        v_tile = cuda.shared.array((TILE, width), q.dtype, alignment=16)
        my_y = cuda.local.array(rows_shape, float32)
        my_scores = cuda.local.array(scores_shape, float32)
        my_weights = cuda.local.array(scores_shape, q.dtype)
        row_max, sum_exp = cuda.local.array(2, float32), cuda.local.array(2, float32)
        sum_rounded = cuda.local.array(2, float32)  # the sum of the weights in 16 bits

        # Line 3: this block's queries. The keys that none of them sees are skipped.
        head, first_query, warp_top = find_tile(queries, last_first=True)
        top = first_query + warp_top
        start, _ = visible_keys(band, first_query)
        _, stop = visible_keys(band, first_query + TILE - 1)
        k_head = matrix_of(k, head // group, keys, features)
        v_head = matrix_of(v, head // group, keys, values)

        # Lines 4 and 5: load the queries, and start the sums.
        copy_rows(q_tile, matrix_of(q, head, queries, features), top=first_query)
        copy_rows(k_tile, k_head, top=start)
        finish_copies()
        clear(my_y)
        for r in unrolled(2):
            row_max[r], sum_exp[r], sum_rounded[r] = LOWEST, float32(0), float32(0)

        for first_key in range(start, stop, TILE):
            # Lines 7 and 8: scores = q @ kᵀ. Each tile is copied while the other one is in use.
            copy_rows(v_tile, v_head, top=first_key)
            times_transposed(my_scores, q_tile, warp_top, k_tile)
            finish_copies()
            if first_key + TILE < stop:
                copy_rows(k_tile, k_head, top=first_key + TILE)
            scale_and_mask(
                my_scores, problem, read_mask, mask, head, top, first_key, transposed=False
            )

            # Line 9, online softmax: when the maximum rises, the sums are rescaled to match.
            for r in unrolled(2):
                new_max = max(row_max[r], max_across_lanes(my_scores, r))
                rescale, row_max[r] = exp(row_max[r] - new_max), new_max
                sum_exp[r] *= rescale
                sum_rounded[r] *= rescale
                for c in unrolled(my_scores.shape[1]):
                    my_scores[r, c] = exp(my_scores[r, c] - new_max)
                    sum_exp[r] += my_scores[r, c]
                scale_row(my_y, r, rescale)

            # Line 10: y += weights @ v.
            round_fragment(my_weights, my_scores)
            multiply(my_y, my_weights, v_tile, top=0, left=0, transposed=False)
            add_rows(sum_rounded, my_weights)
            finish_copies()

        # Lines 12 to 15: divide by the whole sum, and store y and the log-sum-exp. The paper
        # divides by sum_exp. With the rounded weights' own sum, much of their error cancels.
        for r in unrolled(2):
            query = top + row_of(r)
            total, divisor = sum_across_lanes(sum_exp[r]), sum_across_lanes(sum_rounded[r])
            if total == 0 and sees_a_key(problem, read_mask, mask, head, query):
                total = divisor = float32(nan)  # All its scores are -inf, as after an overflow.
            scale_row(my_y, r, float32(0) if divisor == 0 else float32(1) / divisor)
            write_statistics(lse, residue, queries, head, query, row_max[r], total)
        store_fragment(my_y, matrix_of(y, head, queries, values), top=top, left=0)

    return flash_attention_forward_kernel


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
    """The gradients of `attention_backward`, with each tile of weights recomputed (Algorithm 2).

    Softmax's backward pass needs dot = sum(dweights * weights) over all the keys. Since
    dweights = dy @ vᵀ and y = weights @ v, that is sum(dy * y), which needs no weights.

    dy: (heads, queries, values). dq, dk and dv are shaped as q, k and v.
    """
    dq, dk, dv, dot = empty_like(q), empty_like(k), empty_like(v), empty_like(lse)
    plan_streaming((lse.size, y.shape[2]), y.dtype).launch(_dot, dy, y, dot)
    # The paper has one kernel, whose blocks add to dq atomically, in an order that varies. Two
    # kernels compute the weights twice, but each sum has one owner, and so always the same bits.
    problem = problem_of(q, v, factor, offset, window)
    inputs = dy, q, k, v, lse, residue, dot
    launch_tiles(_backward_dq, q, problem, mask, which_mask, *inputs, dq)
    launch_tiles(_backward_dk_dv, k, problem, mask, which_mask, *inputs, dk, dv)
    return dq, dk, dv


@cache
def _dot(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def flash_attention_dot_kernel(layout: Layout, dy: Buffer, y: Buffer, dot: Buffer) -> None:
        row = find_row(layout, vec_size)  # A head is so narrow that a row is a single tile.
        my_dy = cuda.local.array(per_thread, real)
        my_y = cuda.local.array(per_thread, real)
        load_row(my_dy, dy, row, tile=0, padding=real(0))
        load_row(my_y, y, row, tile=0, padding=real(0))
        my_dot = real(0)
        for k in range(per_thread):
            my_dot += my_dy[k] * my_y[k]
        write_scalar(dot, row, group_sum(my_dot, row))

    return flash_attention_dot_kernel


@cache
def _backward_dq(width: int, read_mask: DeviceFunction) -> Kernel:
    """A block takes 64 queries, and goes through the keys that they see, `step` at a time."""
    step = BACKWARD_STEPS[width]
    rows_shape, scores_shape = fragment_shape(WARP_ROWS, width), fragment_shape(WARP_ROWS, step)

    @slow_to_compile("flash attention")
    @cuda.jit(launch_bounds=(THREADS, 2))  # With more than 2 blocks, registers would spill.
    def flash_attention_backward_dq_kernel(
        problem: Problem,
        mask: Mask,
        dy: Buffer,
        q: Buffer,
        k: Buffer,
        v: Buffer,
        lse: Buffer,
        residue: Buffer,
        dot: Buffer,
        dq: Buffer,
    ) -> None:
        queries, keys, features, values, group, factor, band = problem
        q_tile = cuda.shared.array((TILE, width), q.dtype, alignment=16)
        dy_tile = cuda.shared.array((TILE, width), q.dtype, alignment=16)
        k_tiles = cuda.shared.array((2, step, width), q.dtype, alignment=16)
        v_tiles = cuda.shared.array((2, step, width), q.dtype, alignment=16)
        my_dq = cuda.local.array(rows_shape, float32)
        my_scores = cuda.local.array(scores_shape, float32)
        my_dweights = cuda.local.array(scores_shape, float32)
        my_dscores = cuda.local.array(scores_shape, q.dtype)

        head, first_query, warp_top = find_tile(queries, last_first=True)
        top = first_query + warp_top
        start, _ = visible_keys(band, first_query)
        _, stop = visible_keys(band, first_query + TILE - 1)
        k_head = matrix_of(k, head // group, keys, features)
        v_head = matrix_of(v, head // group, keys, values)

        copy_rows(q_tile, matrix_of(q, head, queries, features), top=first_query)
        copy_rows(dy_tile, matrix_of(dy, head, queries, values), top=first_query)
        clear(my_dq)
        # Double buffering: each turn starts to copy one tile, and works on the one before it.
        stage = 0
        for next_key in range(start, stop + step, step):
            finish_copies()
            if next_key < stop:
                copy_rows(k_tiles[1 - stage], k_head, top=next_key)
                copy_rows(v_tiles[1 - stage], v_head, top=next_key)
            if next_key > start:
                first_key = next_key - step
                times_transposed(my_scores, q_tile, warp_top, k_tiles[stage])
                scale_and_mask(
                    my_scores, problem, read_mask, mask, head, top, first_key, transposed=False
                )
                times_transposed(my_dweights, dy_tile, warp_top, v_tiles[stage])
                for r in unrolled(2):
                    query = top + row_of(r)
                    my_lse, my_residue, my_dot = read_statistics(
                        lse, residue, dot, queries, head, query
                    )
                    for c in unrolled(my_scores.shape[1]):
                        weight = exp(my_scores[r, c] - my_lse - my_residue)
                        my_dweights[r, c] = weight * (my_dweights[r, c] - my_dot)
                round_fragment(my_dscores, my_dweights)
                multiply(my_dq, my_dscores, k_tiles[stage], top=0, left=0, transposed=False)
            stage = 1 - stage

        for r in unrolled(2):
            scale_row(my_dq, r, factor)
        store_fragment(my_dq, matrix_of(dq, head, queries, features), top=top, left=0)

    return flash_attention_backward_dq_kernel


@cache
def _backward_dk_dv(width: int, read_mask: DeviceFunction) -> Kernel:
    """A block takes 64 keys, and goes through the queries that see them, in each head of a group.

    Its scores are transposed, with a row for each key, to be the left operand of dk and dv.
    """
    step = BACKWARD_STEPS[width]
    rows_shape, scores_shape = fragment_shape(WARP_ROWS, width), fragment_shape(WARP_ROWS, step)

    @slow_to_compile("flash attention")
    @cuda.jit(launch_bounds=(THREADS, 2))
    def flash_attention_backward_dk_dv_kernel(
        problem: Problem,
        mask: Mask,
        dy: Buffer,
        q: Buffer,
        k: Buffer,
        v: Buffer,
        lse: Buffer,
        residue: Buffer,
        dot: Buffer,
        dk: Buffer,
        dv: Buffer,
    ) -> None:
        queries, keys, features, values, group, factor, band = problem
        k_tile = cuda.shared.array((TILE, width), q.dtype, alignment=16)
        v_tile = cuda.shared.array((TILE, width), q.dtype, alignment=16)
        q_tiles = cuda.shared.array((2, step, width), q.dtype, alignment=16)
        dy_tiles = cuda.shared.array((2, step, width), q.dtype, alignment=16)
        my_dk = cuda.local.array(rows_shape, float32)
        my_dv = cuda.local.array(rows_shape, float32)
        my_scores = cuda.local.array(scores_shape, float32)
        my_dweights = cuda.local.array(scores_shape, float32)
        my_rounded = cuda.local.array(scores_shape, q.dtype)

        key_head, first_key, warp_top = find_tile(keys, last_first=False)
        top = first_key + warp_top
        start, stop = attending_queries(band, queries, first_key, first_key + TILE - 1)

        copy_rows(k_tile, matrix_of(k, key_head, keys, features), top=first_key)
        copy_rows(v_tile, matrix_of(v, key_head, keys, values), top=first_key)
        clear(my_dk)
        clear(my_dv)
        stage = 0
        for head in range(key_head * group, (key_head + 1) * group):
            q_head = matrix_of(q, head, queries, features)
            dy_head = matrix_of(dy, head, queries, values)
            for next_query in range(start, stop + step, step):
                finish_copies()
                if next_query < stop:
                    copy_rows(q_tiles[1 - stage], q_head, top=next_query)
                    copy_rows(dy_tiles[1 - stage], dy_head, top=next_query)
                if next_query > start:
                    left = next_query - step
                    times_transposed(my_scores, k_tile, warp_top, q_tiles[stage])
                    scale_and_mask(
                        my_scores, problem, read_mask, mask, head, top, left, transposed=True
                    )
                    times_transposed(my_dweights, v_tile, warp_top, dy_tiles[stage])
                    for c in unrolled(my_scores.shape[1]):
                        query = left + column_of(c)
                        my_lse, my_residue, my_dot = read_statistics(
                            lse, residue, dot, queries, head, query
                        )
                        for r in unrolled(2):
                            my_scores[r, c] = exp(my_scores[r, c] - my_lse - my_residue)
                            my_dweights[r, c] = my_scores[r, c] * (my_dweights[r, c] - my_dot)
                    round_fragment(my_rounded, my_scores)  # my_scores now holds the weights.
                    multiply(my_dv, my_rounded, dy_tiles[stage], top=0, left=0, transposed=False)
                    round_fragment(my_rounded, my_dweights)  # my_dweights now holds dscores.
                    multiply(my_dk, my_rounded, q_tiles[stage], top=0, left=0, transposed=False)
                stage = 1 - stage

        for r in unrolled(2):
            scale_row(my_dk, r, factor)
        store_fragment(my_dk, matrix_of(dk, key_head, keys, features), top=top, left=0)
        store_fragment(my_dv, matrix_of(dv, key_head, keys, values), top=top, left=0)

    return flash_attention_backward_dk_dv_kernel
