"""Running a kernel several times from the same arrays, and noting which bytes each run uses."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import numpy as np

from refnet._util.instrumentation import findings_so_far, profiles
from refnet.emulator.errors import KernelError
from refnet.emulator.frontends.device.memory import host_bytes
from refnet.emulator.frontends.device.operations import on_device
from refnet.emulator.frontends.device.ranges import first_overlap, union
from refnet.emulator.frontends.host_arrays import host_array
from refnet.emulator.machine.state import Verb
from refnet.emulator.runtime.memory import Memory, NamedRegion
from refnet.emulator.runtime.supervision import Operation, Supervisor, supervisor
from refnet.emulator.tools.findings import Findings


@dataclass(eq=False)
class Buffer:
    """All that a kernel can reach through one array, from its lowest element to its highest."""

    name: str
    data: np.ndarray  # the elements, in the order of memory
    marks: np.ndarray  # which bytes are written, if the sanitizer keeps track of that
    is_typed: bool  # whether the kernel is known to take the elements as what the dtype says
    owners: object  # which keep the memory alive

    def copy(self) -> tuple[np.ndarray, np.ndarray]:
        return self.data.copy(), self.marks.copy()

    def within(self, ranges: np.ndarray) -> np.ndarray:
        """A mask of the elements that have a byte in the ranges."""
        starts, ends = (ranges - self.data.ctypes.data).clip(0, self.data.nbytes).T
        edges = np.zeros(self.data.size + 1, np.int32)
        np.add.at(edges, starts // self.data.itemsize, 1)
        np.add.at(edges, -(-ends // self.data.itemsize), -1)
        return edges.cumsum()[:-1] > 0

    def overlaps(self, ranges: np.ndarray) -> bool:
        start = self.data.ctypes.data
        return bool(first_overlap(np.array([[start, start + self.data.nbytes]]), ranges))


State = dict[Buffer, tuple[np.ndarray, np.ndarray]]


class Arrays:
    """The arrays of one call, and what they held before it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._initial: State = {}
        self._spans: set[tuple[int, int]] = set()
        for name, value in arguments.items():
            self._add_argument(name, value)

    def _add_argument(self, name: str, value: Any, is_typed: bool = True) -> None:
        if isinstance(value, tuple):
            for i, item in enumerate(value):
                self._add_argument(f"{name}[{i}]", item)
        elif (array := host_array(name, value)) is not None:
            memory = Memory()
            memory.add_argument(repr(name), array)
            self.add(memory.arguments[0], is_typed)
        elif hasattr(value, "base"):  # a tensor descriptor, or the result of triton.reinterpret
            self._add_argument(name, value.base, is_typed=hasattr(value, "block_shape"))

    def add(self, region: NamedRegion, is_typed: bool) -> None:
        record, array = region.record, region.owners[0]
        assert isinstance(array, np.ndarray)
        span = record.data, record.size - record.size % array.itemsize
        if record.is_writable and record.size and span not in self._spans:
            self._spans.add(span)
            marks = host_bytes(record.written, record.size) if record.written else np.empty(0)
            data = host_bytes(*span).view(array.dtype)
            buffer = Buffer(region.name, data, marks, is_typed, region.owners)
            with on_device():
                self._initial[buffer] = buffer.copy()

    def save(self, ranges: np.ndarray) -> State:
        """Copies of the buffers that have a byte in the ranges."""
        with on_device():
            return {buffer: buffer.copy() for buffer in self._initial if buffer.overlaps(ranges)}

    def values_in(self, state: State, buffer: Buffer) -> np.ndarray:
        return (state.get(buffer) or self._initial[buffer])[0]

    def restore(self, state: State | None = None) -> None:
        """By default, to what they held at first. Where two overlap, the older copy wins."""
        with on_device():
            for buffer, copies in reversed((self._initial if state is None else state).items()):
                buffer.data[:], buffer.marks[:] = copies


class Run(Supervisor):
    """Makes one launch. Unless it `counts`, it prints nothing and no profile or grader sees it."""

    def __init__(self, launch: Callable[[], Any], arrays: Arrays, *, counts: bool = False) -> None:
        self._arrays, self._outer = arrays, supervisor.get() if counts else Supervisor()
        self.max_instructions, self.prints = supervisor.get().max_instructions, counts
        self.faults: dict[Hashable, KernelError] = {}
        self._touched: list[tuple[str, Verb, np.ndarray]] = []

        context = copy_context()
        context.run(supervisor.set, self)
        if not counts:
            context.run(profiles.set, [])
        if not counts or findings_so_far.get():
            context.run(findings_so_far.set, [Findings(self.faults.__setitem__)])
        self.compiled = context.run(launch)

        # An atomic update both reads and writes.
        self.read = union([ranges for _, verb, ranges in self._touched if verb != Verb.WRITES])
        self.written = union([ranges for _, verb, ranges in self._touched if verb != Verb.READS])
        self.results = arrays.save(self.written)

    @contextmanager
    def watching(self, operation: Operation) -> Iterator[None]:
        if memory := operation.memory:
            self._touched = memory.touched = memory.touched or []
            # An array that is reached through a table of pointers may be known only as bytes.
            memory.on_argument = lambda region: self._arrays.add(region, region.record.itemsize > 1)
        with self._outer.watching(operation):
            yield

    def charge(self, work: int) -> None:
        self._outer.charge(work)
