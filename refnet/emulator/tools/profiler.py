"""Counts of what emulated kernels ask of a GPU's memory. Nothing here is timed."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refnet._util.instrumentation import profiles
from refnet._util.tables import Table
from refnet.compiler.availability import how_to_install
from refnet.emulator.codegen import arithmetic, libdevice
from refnet.emulator.ptx.basic_blocks import BasicBlock
from refnet.emulator.ptx.program import Instruction
from refnet.emulator.ptx.source_lines import Line, code_of
from refnet.emulator.runtime.lanes import WARP, Lanes
from refnet.emulator.runtime.memory import Access

SECTOR = 32  # global memory moves in sectors of this many bytes
BANKS, BANK_WIDTH = 32, 4


@dataclass
class Counts:
    bytes_read: int = 0  # of global memory, summed over the threads that ask
    bytes_written: int = 0
    requests: int = 0  # to global memory: one for each warp and instruction
    sectors: int = 0  # that those requests touch
    bank_conflicts: int = 0  # the extra passes in which shared memory serves a request
    instructions: int = 0  # one for each warp
    lane_instructions: int = 0  # one for each active lane
    flops: int = 0  # floating-point operations; a multiply-add is two
    tensor_core_flops: int = 0  # the part of them that is in mma instructions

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
    _work: dict[BasicBlock, dict[Line | None, Counter[str]]] = field(default_factory=dict)

    def _count_launch(self, kernel: Any, shared_bytes: int) -> None:
        self.launches += 1
        self._kernels[kernel].append(shared_bytes)

    def _count_instructions(self, block: BasicBlock, mask: np.ndarray) -> None:
        warps, lanes = int(mask.reshape(-1, WARP).any(axis=1).sum()), int(mask.sum())
        if block not in self._work:
            self._work[block] = _work_by_line(block)
        for line, work in self._work[block].items():
            for counts in (self, self.lines[line]) if line else (self,):
                counts.instructions += warps * work["lane_instructions"]
                counts.lane_instructions += lanes * work["lane_instructions"]
                counts.flops += lanes * work["flops"]
                counts.tensor_core_flops += lanes * work["tensor_core_flops"]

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
            conflicts = _bank_conflicts(access.lanes, addresses, width, access.verb != "updates")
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


def _work_by_line(block: BasicBlock) -> dict[Line | None, Counter[str]]:
    """What one lane does in a basic block, by line of the kernel."""
    work: dict[Line | None, Counter[str]] = defaultdict(Counter)
    for instruction in block.instructions:
        line = instruction.origin[-1] if instruction.origin else None
        family = libdevice if instruction.opcode == "libdevice" else arithmetic
        operations = family.flops(instruction)
        on_tensor_cores = operations if instruction.opcode == "mma" else 0
        work[line].update(lane_instructions=1, flops=operations, tensor_core_flops=on_tensor_cores)
    return work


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


def _bank_conflicts(lanes: np.ndarray, addresses: np.ndarray, width: int, broadcasts: bool) -> int:
    """In each pass a bank serves one word, and broadcasts it to all the lanes that ask for it.

    Accesses of 8 or 16 bytes are served by half or quarter warps. Atomic updates of one word are
    not broadcast, and take a pass each.
    """
    words_each = max(1, width // BANK_WIDTH)
    group = lanes // (WARP // words_each)
    # Wide accesses are aligned, so two collide in all their banks or in none. The first will do.
    wanted = (group << 20) + addresses // BANK_WIDTH
    wanted = np.unique(wanted) if broadcasts else wanted
    group, bank = wanted >> 20, wanted % BANKS
    passes = np.bincount(group * BANKS + bank, minlength=(group[-1] + 1) * BANKS).reshape(-1, BANKS)
    return int(np.maximum(passes.max(axis=1) - 1, 0).sum())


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
