"""How the rows of an `(outer, n, inner)` array are shared out among threads.

A *team* of threads owns a row, and each member holds `per_thread` of its values in registers. What
a team holds at once is a *tile*. Most rows fit in one; longer rows are streamed tile by tile.

    narrow rows   several teams share a warp          threads  0 1 2 3 | 4 5 6 7 | ...
                                                      row      0 0 0 0 | 1 1 1 1 | ...
    wide rows     one team fills the block
    middle axis   neighbouring threads take           threads  0 1 2 3 | 4 5 6 7 | ...
                  neighbouring rows, which lie        row      0 1 2 3 | 0 1 2 3 | ...
                  side by side in memory

The layout is an argument, not a constant, so one compiled kernel serves all three. Threads move
a *pack* of columns at a time: 128 bits' worth if every row starts at a multiple of that, else one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refnet._dtypes import compute_type
from refnet.cuda.runtime.launch import KernelFactory, ceil_div, launch

WARP = 32
ALL_LANES = 0xFFFFFFFF
MAX_THREADS = 1024
NARROW_BLOCK = 128  # threads in a block whose teams each fit in a warp
MIN_PER_THREAD = 8  # one 128-bit load of float16
BUSY_THREADS = 2**18  # about what the largest GPUs run at once
MIN_TILES_PER_SPLIT = 4
STREAMING_THREADS = 256  # a block of a kernel that reads its rows once, and so need not hold them


class Layout(NamedTuple):
    """What a kernel needs to find its row. Sizes that are powers of two come as shifts."""

    rows: int  # outer * inner
    n: int
    inner: int
    tiles: int
    team_bits: int  # a team has 1 << team_bits threads
    across_bits: int  # 1 << across_bits teams are interleaved


@dataclass(frozen=True)
class RowPlan:
    layout: Layout
    real: type
    per_thread: int
    pack: int

    @property
    def streamed(self) -> bool:
        return self.layout.tiles > 1

    @property
    def threads(self) -> int:
        """The threads of all teams together."""
        return self.layout.rows << self.layout.team_bits

    @property
    def useful_splits(self) -> int:
        """Over how many teams to spread each row's tiles, when few rows would leave a GPU idle."""
        to_fill_the_gpu = ceil_div(BUSY_THREADS, max(self.threads, WARP))
        return min(to_fill_the_gpu, ceil_div(self.layout.tiles, MIN_TILES_PER_SPLIT))

    def launch(self, factory: KernelFactory, *args: Any, splits: int = 1, **constants: Any) -> None:
        """Run `factory(real, per_thread, pack, **constants)`, with `splits` teams a row."""
        layout = self.layout
        span = 1 << (layout.team_bits + layout.across_bits)
        block = span if span > WARP else min(NARROW_BLOCK, WARP * ceil_div(self.threads, WARP))
        if block:
            kernel = factory(self.real, self.per_thread, self.pack, **constants)
            grid = (ceil_div(self.threads, block), splits)
            posts = (block // WARP) << layout.across_bits  # see team_reduce
            shared_bytes = posts * np.dtype(self.real).itemsize
            launch(kernel, grid, block, layout, *args, real=self.real, shared_bytes=shared_bytes)


def plan_rows(
    shape: tuple[int, ...], dtype: np.dtype, *, registers: int, max_threads: int = MAX_THREADS
) -> RowPlan:
    """Plan for `(outer, n, inner)` or `(rows, n)`, with at most `registers` a thread for each row.

    A block has 65,536 registers, so each of 1,024 threads gets 64: about 32 for the rows that it
    holds, and the rest to work with.
    """
    outer, n, inner = (*shape, 1)[:3]
    real = compute_type(dtype)
    across = min(WARP, _next_power_of_two(inner))
    pack = 16 // dtype.itemsize if inner == 1 and n * dtype.itemsize % 16 == 0 else 1
    if pack == 1:
        registers //= 2  # each value now has an address of its own

    per_thread = MIN_PER_THREAD
    if n > WARP * MIN_PER_THREAD:
        per_thread = max(MIN_PER_THREAD, registers * 4 // real.itemsize)
    largest_team = max_threads // across
    if n > largest_team * per_thread:  # streamed anyway, and the loop needs registers of its own
        per_thread = min(per_thread, 64 // real.itemsize)
    team = min(largest_team, _next_power_of_two(ceil_div(n, per_thread)))

    layout = Layout(
        rows=outer * inner,
        n=n,
        inner=inner,
        tiles=max(1, ceil_div(n, team * per_thread)),
        team_bits=team.bit_length() - 1,
        across_bits=across.bit_length() - 1,
    )
    return RowPlan(layout, real.type, per_thread, pack)


def plan_streaming(shape: tuple[int, ...], dtype: np.dtype) -> RowPlan:
    """Plan for a kernel that need not hold its rows. `per_thread` is always MIN_PER_THREAD."""
    return plan_rows(shape, dtype, registers=MIN_PER_THREAD, max_threads=STREAMING_THREADS)


def _next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
