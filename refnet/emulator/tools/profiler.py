"""Counts of what emulated kernels ask of a GPU's memory. Nothing here is timed."""

import numbers
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from refnet._util.instrumentation import profiles
from refnet._util.tables import Table
from refnet.compiler.availability import how_to_install
from refnet.emulator.native.types import WARP
from refnet.emulator.ptx.source_lines import Line, code_of
from refnet.emulator.tools.bound.cards import Card, as_card
from refnet.emulator.tools.bound.speed_of_light import Bound, bound_of
from refnet.emulator.tools.bound.work import Work
from refnet.emulator.tools.footprints import DistinctBytes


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
    sample: int | None = None  # how many blocks of each launch it asks to have run
    sampled: bool = False  # whether any launch has left blocks out, and had its counts scaled
    _works: list[Work] = field(default_factory=list)
    _touched: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)  # by id
    _first_fault: str = ""  # among those that were blamed on sampling
    _namesakes: dict[str, list[Any]] = field(default_factory=dict)  # the kernels with each title

    def _title_of(self, kernel: Any) -> str:
        """Kernels from one factory share a name, so all but the first to run get a number.

        The outermost profile is asked, so that the tables of nested ones agree.
        """
        namesakes = self._namesakes.setdefault(kernel.title, [])
        if kernel not in namesakes:
            namesakes.append(kernel)
        earlier = namesakes.index(kernel)
        return f"{kernel.title} #{earlier + 1}" if earlier else kernel.title

    def _add_launch(
        self,
        work: Work,
        by_line: Mapping[Line | None, Mapping[str, int]],
        by_array: Iterable[tuple[str, Mapping[str, int]]],
        footprints: Sequence[DistinctBytes],
    ) -> None:
        self.launches += 1
        self.sampled |= work.sampled
        revisited = sum(f.read + f.written for f in footprints if id(f.allocation) in self._touched)
        self._touched.update({id(f.allocation): f.allocation for f in footprints})
        self._works.append(work._replace(revisited_bytes=revisited))
        for line, counts in by_line.items():
            for total in (self, self.lines[line]) if line else (self,):
                total._add(counts)
        for name, counts in by_array:
            self.arrays[name]._add(counts)

    @property
    def _kernels(self) -> dict[Any, list[Work]]:
        """The launches of each kernel."""
        kernels = defaultdict(list)
        for work in self._works:
            kernels[work.kernel].append(work)
        return kernels

    @property
    def compilers(self) -> list[str]:
        """What compiled the kernels that were launched: NVVM, LLVM, NVRTC, nvcc or Triton."""
        return sorted({kernel.compiler for kernel in self._kernels if kernel.compiler})

    def resources(self, cc: tuple[int, int] = (9, 0)) -> Table:
        """Each kernel's registers, stack and shared memory, as built for that kind of GPU."""
        rows = []
        for kernel, works in self._kernels.items():
            registers, stack, shared = "-", "-", kernel.program.bytes_in("shared")
            if kernel.resources:
                needs = kernel.resources(cc)
                registers, stack = f"{needs.registers:,}", f"{needs.stack_bytes:,}"
                shared = needs.shared_bytes
            shared += max(work.dynamic_shared_bytes for work in works)
            rows.append((works[0].title, f"{len(works):,}", registers, stack, f"{shared:,}"))
        headings = ("kernel", "launches", "registers", "stack bytes", "shared bytes")
        if all(kernel.resources for kernel in self._kernels):
            return Table(f"Built for sm_{cc[0]}{cc[1]}", headings, rows)
        caption = f"Only NVIDIA's compiler can count registers and stack. {how_to_install()}"
        return Table(caption, headings, rows)

    def speed_of_light(self, card: str | Card, *, warm_cache: bool = False) -> Bound:
        """A lower bound on the time of these launches on a card, and the unit that sets it.

        `card` is "T4", "A100", "RTX 4090", "H100", or a `Card`. The arrays are taken to start and
        to end in DRAM. With `warm_cache`, the L2 cache holds as much of them as it can, as it may
        when a benchmark repeats one launch.
        """
        card = as_card(card)
        if not self._works:
            raise ValueError("speed_of_light: no kernel was launched inside this profile")
        return bound_of(self._works, card, warm_cache, self._notes_on_sampling())

    def _notes_on_sampling(self) -> list[str]:
        notes = []
        if self.sampled:
            run = sum(work.blocks_run for work in self._works)
            blocks = sum(work.blocks for work in self._works)
            notes.append(
                f"Sampled: {run:,} of {blocks:,} blocks ran. The counts are scaled up from those, "
                "and the kernels' results are not valid."
            )
        if any(work.sampled and work.fullest_blocks < work.blocks for work in self._works):
            notes.append("Those blocks did unequal work, so a larger sample may give other counts.")
        large = [work for work in self._works if 0 < (self.sample or 0) < work.blocks]
        for title in sorted({work.title for work in large if not work.kernel.can_be_sampled}):
            notes.append(f"All blocks of {title} ran, since they may wait for one another.")
        for title in sorted({work.title for work in self._works if work.lacks_integers}):
            notes.append(f"{title} read integers that sampling left out. Its counts may be wrong.")
        if self._first_fault:
            fault = self._first_fault.splitlines()[0]
            notes.append(f"This fault was passed over, since sampling may have caused it: {fault}")
        return notes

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
        return Table(caption, headings, rows, self._notes_on_sampling())

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


@contextmanager
def profile(*, trace: bool = False, sample: int | None = None) -> Iterator[Profile]:
    """Count every emulated launch inside the block. Layers are emulated meanwhile, GPU or not.

    With `trace`, every request is also listed in the result's `.trace`, so keep the input small.

    With `sample`, only that many blocks of each launch run, and their counts are scaled to the
    whole grid. That makes real sizes quick. The kernels' results are then not valid. Later
    launches may read those, and so are not checked for faults.
    """
    if sample is not None:
        if isinstance(sample, bool) or not isinstance(sample, numbers.Integral) or sample < 1:
            raise ValueError(f"profile: sample is {sample!r}; expected 1 or more blocks, or None")
        sample = int(sample)
    result = Profile(trace=[] if trace else None, sample=sample)
    token = profiles.set((*profiles.get(), result))
    try:
        yield result
    finally:
        profiles.reset(token)
        result.arrays, result.lines = dict(result.arrays), dict(result.lines)
