"""Two streams that use the same bytes, with nothing to order them."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from refnet.emulator.errors import KernelError
from refnet.emulator.frontends.device.memory import Allocation
from refnet.emulator.frontends.device.places import Place
from refnet.emulator.frontends.device.ranges import Listed, Strided, first_overlap
from refnet.emulator.frontends.device.streams import Stream
from refnet.emulator.machine.state import Verb

MAX_ACCESSES = 256  # different ones that are remembered, for each allocation and stream

_PAST = {Verb.READS: "read", Verb.WRITES: "wrote", Verb.UPDATES: "updated"}


class Work(NamedTuple):
    """A launch, a copy, or one of PyTorch's operators."""

    name: str
    stream: Stream
    time: int
    place: Place

    @property
    def is_finished(self) -> bool:
        return self.time <= self.stream.finished


class Access(NamedTuple):
    verb: Verb
    where: Strided | Listed


# In each stream, the latest work that made each access, from the oldest on. Earlier work with the
# same access can be forgotten, since whatever races with it races with the later work too.
_histories: WeakKeyDictionary[Allocation, dict[Stream, dict[Access, Work]]] = WeakKeyDictionary()


def unfinished(allocation: Allocation) -> list[tuple[Access, Work]]:
    """The accesses that the host has not waited for."""
    histories = _histories.get(allocation, {}).values()
    return [(access, work) for h in histories for access, work in h.items() if not work.is_finished]


def record(work: Work, allocation: Allocation, access: Access) -> None:
    history = _histories.setdefault(allocation, {}).setdefault(work.stream, {})
    history.pop(access, None)
    history[access] = work
    if len(history) > MAX_ACCESSES:
        del history[next(iter(history))]


def find_race(
    work: Work, allocation: Allocation, access: Access, name: str
) -> tuple[KernelError, Work] | None:
    """The error and the earlier work, if there is a race. `name` is what to call the memory."""
    histories = _histories.get(allocation, {})
    for stream, history in list(histories.items()):
        if next(reversed(history.values())).is_finished:
            del histories[stream]
        for earlier_access, earlier in reversed(history.items()):
            if work.stream.follows(stream, earlier.time):
                break
            # Two reads never conflict, and neither do two atomic updates.
            if access.verb == earlier_access.verb != Verb.WRITES:
                continue
            if overlap := first_overlap(access.where.ranges(), earlier_access.where.ranges()):
                start, end = (address - allocation.data.ctypes.data for address in overlap)
                error = KernelError(
                    f"{work.place}: {work.name} in {work.stream.name} {access.verb.name.lower()} "
                    f"bytes {start} to {end - 1} of {name or allocation} in a race with "
                    f"{earlier.name} in {stream.name}, which {_PAST[earlier_access.verb]} them at "
                    f"{earlier.place}. Record an event in the one stream and have the other wait "
                    "for it, or synchronize between the two"
                )
                return error, earlier
    return None
