"""Counts of what emulated kernels ask of a GPU's memory. Nothing here is timed."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refnet._util.instrumentation import profiles
from refnet._util.tables import Table
from refnet.compiler.availability import how_to_install
from refnet.emulator.native.types import WARP
from refnet.emulator.ptx.source_lines import Line, code_of

SECTOR = 32  # global memory moves in sectors of this many bytes
BANKS, BANK_WIDTH = 32, 4


@dataclass
class Counts:
    bytes_read: int = 0  # of global memory, summed over the threads that ask
    bytes_written: int = 0
    requests: int = 0  # to global memory: one for each warp and instruction
    sectors: int = 0  # that those requests touch
    shared_requests: int = 0
    bank_conflicts: int = 0  # the extra passes in which shared memory serves a request
    atomics: int = 0  # in global or shared memory: one for each thread
    instructions: int = 0  # one for each warp
    lane_instructions: int = 0  # one for each active lane
    longest_thread: int = 0  # the most instructions that any thread runs, summed over launches
    flops: int = 0  # floating-point operations; a multiply-add is two
    tensor_core_flops: int = 0  # the part of them that is in mma instructions

    def _add(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            setattr(self, name, getattr(self, name) + count)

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
    _kernels: dict[Any, list[int]] = field(default_factory=lambda: defaultdict(list))

    def _add_launch(
        self,
        kernel: Any,
        shared_bytes: int,
        by_line: Mapping[Line | None, Mapping[str, int]],
        by_array: Iterable[tuple[str, Mapping[str, int]]],
    ) -> None:
        self.launches += 1
        self._kernels[kernel].append(shared_bytes)
        for line, counts in by_line.items():
            for total in (self, self.lines[line]) if line else (self,):
                total._add(counts)
        for name, counts in by_array:
            self.arrays[name]._add(counts)

    @property
    def compilers(self) -> list[str]:
        """What compiled the kernels that were launched: NVVM, LLVM, NVRTC or Triton."""
        return sorted({kernel.compiler for kernel in self._kernels if kernel.compiler})

    def resources(self, cc: tuple[int, int] = (9, 0)) -> Table:
        """Each kernel's registers, stack and shared memory, as built for that kind of GPU."""
        rows = []
        for kernel, dynamic_bytes in self._kernels.items():
            registers, stack, shared = "-", "-", kernel.program.bytes_in("shared")
            if kernel.resources:
                needs = kernel.resources(cc)
                registers, stack = f"{needs.registers:,}", f"{needs.stack_bytes:,}"
                shared = needs.shared_bytes
            shared += max(dynamic_bytes)
            rows.append((kernel.title, f"{len(dynamic_bytes):,}", registers, stack, f"{shared:,}"))
        headings = ("kernel", "launches", "registers", "stack bytes", "shared bytes")
        if all(kernel.resources for kernel in self._kernels):
            return Table(f"Built for sm_{cc[0]}{cc[1]}", headings, rows)
        caption = f"Only NVIDIA's compiler can count registers and stack. {how_to_install()}"
        return Table(caption, headings, rows)

    def _table(self) -> Table:
        headings = ("line", "read", "written", "sectors/request", "conflicts", "lanes", "code")
        rows = [
            (
                str(line) if os.path.isfile(line.file) else str(line.number),  # a notebook's cell
                f"{counts.bytes_read:,}",
                f"{counts.bytes_written:,}",
                f"{counts.sectors_per_request:.1f}" if counts.requests else "-",
                f"{counts.bank_conflicts:,}",
                f"{counts.lanes_active:.0%}",
                code_of(line)[:60],
            )
            for line, counts in sorted(self.lines.items())
            if counts.requests or counts.bank_conflicts
        ]
        caption = (
            f"On the emulator: launches {self.launches}, global bytes read {self.bytes_read:,}, "
            f"written {self.bytes_written:,}"
        )
        if self.compilers:
            caption += f"; compiled by {' and '.join(self.compilers)}"
        return Table(caption, headings, rows)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


@contextmanager
def profile(*, trace: bool = False) -> Iterator[Profile]:
    """Count every emulated launch inside the block. Layers are emulated meanwhile, GPU or not.

    With `trace`, every request is also listed in the result's `.trace`, so keep the input small.
    """
    result = Profile(trace=[] if trace else None)
    token = profiles.set((*profiles.get(), result))
    try:
        yield result
    finally:
        profiles.reset(token)
        result.arrays, result.lines = dict(result.arrays), dict(result.lines)
