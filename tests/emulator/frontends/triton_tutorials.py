"""The kinds of kernel that Triton's tutorials teach, written afresh."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def persistent_softmax(x, y, rows, width, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=3):
        values = tl.load(x + row * width + i, mask=i < width, other=-float("inf"))
        tl.store(y + row * width + i, tl.softmax(values), mask=i < width)


@triton.jit
def column_sums_under_a_lock(x, sums, lock, width, BLOCK: tl.constexpr, ORDER: tl.constexpr):
    """As a layer norm's backward pass adds up the gradient of its weight."""
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + i, mask=i < width)
    while tl.atomic_cas(lock, 0, 1, sem=ORDER) == 1:
        pass
    tl.store(sums + i, tl.load(sums + i, mask=i < width) + row, mask=i < width)
    tl.debug_barrier()  # one thread releases the lock, so it must wait for the others' stores
    tl.atomic_xchg(lock, 0, sem=ORDER)


@triton.jit
def matmul(a, b, c, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        across, down = inner[None, :], inner[:, None]
        left = tl.load(a + rows * k + across, mask=(rows < m) & (across < k), other=0)
        right = tl.load(b + down * n + columns, mask=(down < k) & (columns < n), other=0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)
    tl.store(c + rows * n + columns, total, mask=(rows < m) & (columns < n))


@triton.jit
def causal_flash_attention(q, k, v, y, time, scale, FEATURES: tl.constexpr, TILE: tl.constexpr):
    queries = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    q_tile = tl.load(q + queries * FEATURES + features, mask=queries < time, other=0)
    row_max, sum_exp = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, FEATURES), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        keys = start + tl.arange(0, TILE)
        offsets, mask = keys[:, None] * FEATURES + features, keys[:, None] < time
        scores = scale * tl.dot(q_tile, tl.load(k + offsets, mask=mask, other=0).T)
        scores = tl.where(keys[None, :] <= queries, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        v_tile = tl.load(v + offsets, mask=mask, other=0)
        total = tl.dot(weights.to(v_tile.dtype), v_tile, total * rescale[:, None])
        row_max, sum_exp = new_max, sum_exp * rescale + tl.sum(weights, 1)
    tl.store(y + queries * FEATURES + features, total / sum_exp[:, None], mask=queries < time)


@triton.jit
def dropout(x, y, bits, rate, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.where(tl.rand(seed, i) > rate, tl.load(x + i) / (1 - rate), 0))
    tl.store(bits + i, tl.randint(seed, i))


@triton.jit
def along_a_row(x, y, OPERATION: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    values = tl.load(x + i)
    if OPERATION == "cumsum":
        result = tl.cumsum(values, 0)
    elif OPERATION == "sum of squares":
        result = tl.sum(values * values)
    elif OPERATION == "sort":
        result = tl.sort(values)
    elif OPERATION == "flip":
        result = tl.flip(values, 0)
    elif OPERATION == "argmax":
        result = tl.argmax(values, 0)
    elif OPERATION == "histogram":
        result = tl.histogram(values, BLOCK)
    elif OPERATION == "gather":
        result = tl.gather(values, values, 0)
    elif OPERATION == "transpose":
        result = values.reshape(16, BLOCK // 16).T.reshape(BLOCK)
    tl.store(y + i, result)


@triton.jit
def special_functions(x, y):
    i = tl.arange(0, 64)
    value = tl.load(x + i)
    tl.store(y + i, libdevice.asin(value))
    tl.store(y + 64 + i, libdevice.tanh(value))
    tl.store(y + 128 + i, tl.erf(value))
    tl.store(y + 192 + i, libdevice.pow(value, value))
    tl.store(y + 256 + i, tl.sin(1e6 * value))


@triton.jit
def scatter(x, sums, maxima, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(sums + i % 4, tl.load(x + i))
    tl.atomic_max(maxima + i % 4, tl.load(x + i).to(tl.float32))
