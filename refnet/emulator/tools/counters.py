"""The profiler's counts for one launch. Native code keeps them, and Python then adds them up."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from refnet.emulator.codegen.instructions import flops
from refnet.emulator.codegen.tables import ThreadedCode
from refnet.emulator.machine.heap import allocate
from refnet.emulator.machine.state import Access, Block, Event, Request, Space, Step, Verb, Warp
from refnet.emulator.machine.threads import warps_in
from refnet.emulator.native.functions import native
from refnet.emulator.native.loading import address_of
from refnet.emulator.native.operations import (
    count_ones,
    each_lane,
    first_lane,
    fold,
    lane_numbers,
    lanes_in,
    mask_of,
    maximum,
)
from refnet.emulator.native.types import WARP, Array, Lanes, Struct, i32, i64, size_of, u32
from refnet.emulator.native.values import convert, where
from refnet.emulator.ptx.addresses import ALIGNMENT
from refnet.emulator.ptx.basic_blocks import BasicBlock
from refnet.emulator.ptx.source_lines import Line
from refnet.emulator.tools import profiler
from refnet.emulator.tools.profiler import BANK_WIDTH, BANKS, SECTOR, Profile

_TRACE_BUFFER = 256  # requests


class Traffic(Struct):
    accesses: i64
    bytes_read: i64
    bytes_written: i64
    requests: i64
    sectors: i64
    shared_requests: i64
    bank_conflicts: i64
    atomics: i64


class Visits(Struct):
    """To one basic block."""

    warps: i64
    lanes: i64
    longest_thread: i64  # the instructions by which its visits made the longest thread longer


class Traced(Struct):
    addresses: Lanes[i64]
    block: i64
    warp: i64
    lanes: u32
    region: i32
    space: i32
    verb: i32
    itemsize: i32
    count: i32


class Tables(Struct):
    by_step: Array[Traffic]
    by_basic_block: Array[Visits]
    trace: Array[Traced]  # null if none is wanted
    traced: i64
    longest_thread: i64  # so far


@native
def observe(event: i32, warp: Warp, step: Step, mask: u32) -> None:
    launch, block = warp.launch, warp.block
    tables: Tables = launch.profiler_state
    if event == Event.BASIC_BLOCK:
        visits = tables.by_basic_block[block.pc]
        visits.warps += count_ones(mask_of(block.running != 0))
        visits.lanes += fold("add", count_ones(block.running))
        _count_each_thread(block, tables)
    elif launch.access.region.space == Space.GLOBAL or launch.access.region.space == Space.SHARED:
        _count_access(launch.access, tables)


@native
def _count_each_thread(block: Block, tables: Tables) -> None:
    instructions, longest = block.launch.basic_blocks[block.pc].instructions, tables.longest_thread
    for w in each_lane(warps_in(block.running)):
        warp = block.warps[w]
        warp.executed += where(lanes_in(block.running[w]), instructions, 0)
        longest = maximum(longest, fold("max", warp.executed))
    tables.by_basic_block[block.pc].longest_thread += longest - tables.longest_thread
    tables.longest_thread = longest


@native
def _count_access(access: Access, tables: Tables) -> None:
    region, launch, width = access.region, access.warp.launch, access.itemsize * access.count
    addresses = access.starts + region.start % ALIGNMENT
    if not region.traffic:
        region.traffic = allocate(launch, size_of(Traffic))
    if not region.traffic:
        return
    is_global, moved = region.space == Space.GLOBAL, width * count_ones(access.lanes)
    sectors = _distinct(addresses // SECTOR, access.lanes) if is_global else 0
    conflicts = 0 if is_global else _bank_conflicts(access, addresses)
    launch.work += 20

    for traffic in (tables.by_step[access.step.number], region.traffic.view(Traffic)):
        traffic.accesses += 1
        traffic.requests += is_global
        traffic.sectors += sectors
        traffic.shared_requests += not is_global
        traffic.bank_conflicts += conflicts
        traffic.atomics += count_ones(access.lanes) if access.verb == Verb.UPDATES else 0
        traffic.bytes_read += moved if is_global and access.verb != Verb.WRITES else 0
        traffic.bytes_written += moved if is_global and access.verb != Verb.READS else 0

    if tables.trace:
        traced = tables.trace[tables.traced]
        traced.addresses, traced.lanes, traced.region = addresses, access.lanes, region.number
        traced.block, traced.warp = access.warp.block.number, access.warp.number
        traced.space, traced.verb = region.space, access.verb
        traced.itemsize, traced.count = access.itemsize, access.count
        tables.traced += 1
        if tables.traced == _TRACE_BUFFER:
            launch.work += 1000 * _TRACE_BUFFER
            launch.host(Request.TRACE)
            tables.traced = 0


@native
def _distinct(values: Lanes[i64], lanes: u32) -> i64:
    count = 0
    while lanes:
        lanes &= ~mask_of(values == values[first_lane(lanes)])
        count += 1
    return count


@native
def _bank_conflicts(access: Access, addresses: Lanes[i64]) -> i64:
    """In each pass a bank serves one word, and broadcasts it to all the lanes that ask for it.

    Accesses of 8 or 16 bytes are served by half or quarter warps. Atomic updates of one word are
    not broadcast, and take a pass each.
    """
    # Wide accesses are aligned, so two collide in all their banks or in none. The first will do.
    words, extra_passes = (addresses // BANK_WIDTH).astype(i32), 0
    together = WARP // maximum(access.itemsize * access.count // BANK_WIDTH, 1)
    for first in range(0, WARP, together):
        lanes: u32 = access.lanes & (((1 << together.astype(i64)) - 1) << first)
        passes = convert(0, Lanes[i32])  # for each bank
        while lanes:
            word = words[first_lane(lanes)]
            passes += lane_numbers() == word % BANKS
            lanes &= lanes - 1 if access.verb == Verb.UPDATES else ~mask_of(words == word)
        extra_passes += maximum(fold("max", passes) - 1, 0)
    return extra_passes


class Counters:
    def __init__(self, launch: Any, code: ThreadedCode, profiles: Sequence[Profile]) -> None:
        self._launch, self._code, self._profiles = launch, code, profiles
        self._by_step = np.zeros(len(code.plans), Traffic.dtype())
        self._by_basic_block = np.zeros(len(code.blocks), Visits.dtype())
        self._trace = np.zeros(_TRACE_BUFFER, Traced.dtype())
        is_traced = any(profile.trace is not None for profile in profiles)
        self._tables = Tables.new(
            by_step=self._by_step.ctypes.data,
            by_basic_block=self._by_basic_block.ctypes.data,
            trace=self._trace.ctypes.data * is_traced,
        )
        launch.profiler, launch.profiler_state = address_of(observe), ctypes.addressof(self._tables)

    def add_to_trace(self, names: Sequence[str]) -> None:
        """`names` are those of the launch's regions."""
        requests = [_request(row, names) for row in self._trace[: self._tables.traced]]
        for profile in self._profiles:
            if profile.trace is not None:
                profile.trace += requests

    def add_to_profiles(self, kernel: Any, regions: Sequence[tuple[str, Any]]) -> None:
        self.add_to_trace([name for name, _ in regions])
        by_line: defaultdict[Line | None, Counter[str]] = defaultdict(Counter)
        visits = self._by_basic_block.tolist()
        for block, (warps, lanes, longest) in zip(self._code.blocks, visits, strict=True):
            for line, work in _work_by_line(block).items() if warps else ():
                by_line[line].update({name: lanes * count for name, count in work.items()})
                by_line[line]["instructions"] += warps * work["lane_instructions"]
            for line, share in _shares_by_line(block, longest) if longest else ():
                by_line[line]["longest_thread"] += share
        for step in np.flatnonzero(self._by_step["accesses"]):
            origin = self._code.plans[step].instruction.origin
            by_line[origin[-1] if origin else None].update(_counts(self._by_step[step].tolist()))
        by_array = []
        for name, record in regions:
            if record.traffic:
                traffic = [getattr(Traffic.at(record.traffic), f) for f in Traffic.fields()]
                by_array.append((name.strip("'"), _counts(traffic)))
        for profile in self._profiles:
            profile._add_launch(kernel, self._launch.dynamic_shared_bytes, by_line, by_array)


def _counts(traffic: Sequence[int]) -> dict[str, int]:
    return {
        name: n for name, n in zip(Traffic.fields(), traffic, strict=True) if name != "accesses"
    }


_work: WeakKeyDictionary[BasicBlock, dict[Line | None, Counter[str]]] = WeakKeyDictionary()


def _work_by_line(block: BasicBlock) -> dict[Line | None, Counter[str]]:
    """What one lane does in a basic block, by line of the kernel."""
    if block not in _work:
        work: dict[Line | None, Counter[str]] = defaultdict(Counter)
        for instruction in block.instructions:
            if instruction.is_counted:
                operations = flops(instruction)
                work[instruction.origin[-1] if instruction.origin else None].update(
                    lane_instructions=1,
                    flops=operations,
                    tensor_core_flops=operations * (instruction.opcode == "mma"),
                )
        _work[block] = work
    return _work[block]


def _shares_by_line(block: BasicBlock, total: int) -> Iterator[tuple[Line | None, int]]:
    """Divide a count among a basic block's lines, in proportion to their instructions."""
    work = _work_by_line(block)
    ends = np.cumsum([counts["lane_instructions"] for counts in work.values()])
    return zip(work, np.diff(total * ends // ends[-1], prepend=0).tolist(), strict=True)


def _request(row: Any, names: Sequence[str]) -> profiler.Request:
    lanes = np.flatnonzero(int(row["lanes"]) >> np.arange(WARP) & 1)
    itemsize, count = int(row["itemsize"]), int(row["count"])
    return profiler.Request(
        array=names[row["region"]].strip("'"),
        space=Space(row["space"]).name.lower(),
        verb=Verb(row["verb"]).name.lower(),
        block=int(row["block"]),
        threads=(WARP * row["warp"] + lanes).repeat(count),
        addresses=(row["addresses"][lanes, None] + itemsize * np.arange(count)).ravel(),
        itemsize=itemsize,
    )
