"""Counts of what emulated kernels ask of a GPU's memory. Counts, never times."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refnet._tables import Table
from refnet.emulator import toolchain
from refnet.emulator.lanes import WARP, Lanes
from refnet.emulator.memory import Access
from refnet.emulator.program import Instruction, Line

SECTOR = 32  # global memory moves in sectors of this many bytes
BANKS, BANK_WIDTH = 32, 4

profiles: ContextVar[tuple["Profile", ...]] = ContextVar("profiles", default=())


@dataclass
class Counts:
    bytes_read: int = 0  # of global memory, summed over the threads that ask
    bytes_written: int = 0
    requests: int = 0  # to global memory: one for each warp and instruction
    sectors: int = 0  # that those requests touch
    bank_conflicts: int = 0  # extra turns that shared memory needs
    instructions: int = 0  # one for each warp
    lane_instructions: int = 0  # one for each active lane

    @property
    def sectors_per_request(self) -> float:
        return self.sectors / self.requests if self.requests else 0.0

    @property
    def lanes_active(self) -> float:
        return self.lane_instructions / (WARP * self.instructions) if self.instructions else 0.0


class Request(NamedTuple):
    """One warp's access to one array. A thread that moves several elements is listed for each."""

    array: str
    space: str  # global or shared
    verb: str  # reads, writes or updates
    block: int
    threads: np.ndarray  # their numbers within the block
    addresses: np.ndarray  # in bytes, from the start of the array's allocation
    itemsize: int


@dataclass(repr=False)
class Profile(Counts):
    """The totals, and the same counts by array argument and by line of each kernel."""

    launches: int = 0
    arrays: dict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))
    lines: dict[Line, Counts] = field(default_factory=lambda: defaultdict(Counts))
    trace: list[Request] | None = None
    _kernels: dict[tuple[Any, ...], list[int]] = field(default_factory=lambda: defaultdict(list))

    def _count_launch(self, kernel: Any, signature: tuple[Any, ...], shared_bytes: int) -> None:
        self.launches += 1
        self._kernels[kernel, signature].append(shared_bytes)

    def _count_instructions(self, lines: Counter[Line], mask: np.ndarray) -> None:
        warps, lanes = int(mask.reshape(-1, WARP).any(axis=1).sum()), int(mask.sum())
        for line, instructions in lines.items():
            for counts in (self, self.lines[line]):
                counts.instructions += warps * instructions
                counts.lane_instructions += lanes * instructions

    def _count_access(self, access: Access, instruction: Instruction, lanes: Lanes) -> None:
        region, width = access.region, access.dtype.itemsize * access.count
        if region.space not in ("global", "shared"):
            return
        tallies = [self, self.arrays[region.name.strip("'")]]
        tallies += [self.lines[line] for line in instruction.origin[-1:]]
        addresses = access.offsets + region.start % 256
        if self.trace is not None:
            self.trace.extend(_requests(access, addresses, lanes))
        if region.space == "shared":
            conflicts = _bank_conflicts(access.lanes, addresses, width)
            for counts in tallies:
                counts.bank_conflicts += conflicts
            return

        warps = access.lanes // WARP
        requests = 1 + int(np.count_nonzero(np.diff(warps)))
        sectors = len(np.unique((warps << 40) + addresses // SECTOR))
        for counts in tallies:
            counts.bytes_read += width * len(warps) * (access.verb != "writes")
            counts.bytes_written += width * len(warps) * (access.verb != "reads")
            counts.requests += requests
            counts.sectors += sectors

    def resources(self, cc: tuple[int, int] = (9, 0)) -> Table:
        """Each kernel's registers, stack and shared memory, as built for that kind of GPU."""
        rows = []
        for (kernel, signature), dynamic_bytes in self._kernels.items():
            registers, stack, shared = toolchain.resources(kernel, signature, cc)
            function = kernel.py_func
            name = (
                f"{Path(function.__code__.co_filename).stem}.{function.__qualname__.split('.<')[0]}"
            )
            figures = (len(dynamic_bytes), registers, stack, shared + max(dynamic_bytes))
            rows.append((name, *(f"{figure:,}" for figure in figures)))
        headings = ("kernel", "launches", "registers", "stack bytes", "shared bytes")
        return Table(f"Built for sm_{cc[0]}{cc[1]}", headings, rows)

    def _table(self) -> Table:
        headings = ("line", "read", "written", "sectors/request", "conflicts", "lanes", "code")
        rows = [
            (
                str(line) if Path(line.file).exists() else str(line.number),  # a notebook's cell
                f"{counts.bytes_read:,}",
                f"{counts.bytes_written:,}",
                f"{counts.sectors_per_request:.1f}" if counts.requests else "-",
                f"{counts.bank_conflicts:,}",
                f"{counts.lanes_active:.0%}",
                linecache.getline(*line).strip()[:60],
            )
            for line, counts in sorted(self.lines.items())
            if counts.requests or counts.bank_conflicts
        ]
        caption = (
            f"On the emulator: launches {self.launches}, global bytes read {self.bytes_read:,}, "
            f"written {self.bytes_written:,}"
        )
        return Table(caption, headings, rows)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def _requests(access: Access, addresses: np.ndarray, lanes: Lanes) -> Iterator[Request]:
    region, itemsize = access.region, access.dtype.itemsize
    within_access = np.arange(access.count) * itemsize
    starts_of_warps = np.flatnonzero(np.diff(access.lanes // WARP)) + 1
    for warp in np.split(np.arange(len(addresses)), starts_of_warps):
        members = access.lanes[warp]
        yield Request(
            array=region.name.strip("'"),
            space=region.space,
            verb=access.verb,
            block=lanes.blocks[lanes.block_of[members[0]]],
            threads=lanes.thread_of[members].repeat(access.count),
            addresses=(addresses[warp, None] + within_access).ravel(),
            itemsize=itemsize,
        )


def _bank_conflicts(lanes: np.ndarray, addresses: np.ndarray, width: int) -> int:
    """A bank serves one word a turn, to all who want it. Wide accesses go by parts of a warp."""
    words_each = max(1, width // BANK_WIDTH)
    group = lanes // (WARP // words_each)
    # Being aligned, wide accesses collide in all of their banks or in none, so the first decides.
    wanted = np.unique((group << 20) + addresses // BANK_WIDTH)
    group, bank = wanted >> 20, wanted % BANKS
    turns = np.bincount(group * BANKS + bank, minlength=(group[-1] + 1) * BANKS).reshape(-1, BANKS)
    return int(np.maximum(turns.max(axis=1) - 1, 0).sum())


@contextmanager
def profile(*, trace: bool = False) -> Iterator[Profile]:
    """Count every emulated launch inside the block. Layers are emulated meanwhile, GPU or not.

    With `trace`, every request is also listed in the result's `.trace`, so keep the input small.
    """
    if reason := toolchain.obstacle():
        raise RuntimeError(f"profile() runs compiled kernels on the emulator, but {reason}")
    result = Profile(trace=[] if trace else None)
    token = profiles.set((*profiles.get(), result))
    try:
        yield result
    finally:
        profiles.reset(token)
        result.arrays, result.lines = dict(result.arrays), dict(result.lines)
