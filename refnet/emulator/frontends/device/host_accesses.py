"""The host using pinned or managed memory that a stream may still be using.

Until the host waits for the stream, the pages that its work wrote are closed to the host, and those
that it read are read-only. So a premature access is a segmentation fault, which is caught here.

A page that the work used only in part stays open. The host may rightly use the rest of it, and
if a system call did so it would fail, with no fault to catch. The exception is an allocation of a
single page, such as one that holds a result.
"""

import atexit
from collections.abc import Iterator

import numpy as np

from refnet.emulator.errors import KernelError
from refnet.emulator.frontends.device import faults, pages, races
from refnet.emulator.frontends.device.memory import Allocation, Kind
from refnet.emulator.frontends.device.pages import Protection
from refnet.emulator.frontends.device.places import here
from refnet.emulator.frontends.device.ranges import first_overlap, union
from refnet.emulator.machine.state import Verb
from refnet.emulator.tools.findings import report

MAX_RUNS = 1000  # of protected pages in one allocation, since the system limits their number

_watched: set[Allocation] = set()
_protected: list[tuple[range, Protection, Allocation]] = []


def watch(allocation: Allocation) -> None:
    if pages.CAN_PROTECT and allocation.kind is not Kind.DEVICE:
        _watched.add(allocation)


def protect() -> None:
    """Close to the host whatever unfinished work has used."""
    for allocation in list(_watched):
        accesses = [access for access, _ in races.unfinished(allocation)]
        if allocation.freed_at or not accesses:
            _watched.discard(allocation)
            continue
        _handler.install()
        written = [access for access in accesses if access.verb != Verb.READS]
        for protection, chosen in ((Protection.READ, accesses), (Protection.NONE, written)):
            for span in _pages_of(allocation, union([a.where.ranges() for a in chosen])):
                _protected.append((span, protection, allocation))
                pages.protect(span.start, len(span), protection)


@atexit.register
def unprotect() -> None:
    """Open everything, as the device's own work needs."""
    for span, _, _ in _protected:
        pages.protect(span.start, len(span), Protection.READ_WRITE)
    _protected.clear()
    _handler.uninstall()


def _pages_of(allocation: Allocation, ranges: np.ndarray) -> Iterator[range]:
    starts, ends = ranges.T
    if allocation.kind is not Kind.REGISTERED:  # The rest of its last page is unused.
        last = allocation.address + allocation.size
        ends = np.where(ends == last, last + pages.SIZE - 1, ends)
        if allocation.size <= pages.SIZE and len(ranges):
            starts, ends = np.array([[allocation.address], [allocation.address + pages.SIZE]])
    starts, ends = starts + -starts % pages.SIZE, ends - ends % pages.SIZE
    for run in np.flatnonzero(starts < ends)[:MAX_RUNS]:
        yield range(starts[run], ends[run])


def _on_fault(address: int) -> bool:
    hits = [(protection, owner) for span, protection, owner in _protected if address in span]
    if not hits:
        return False
    for span, _, owner in _protected:  # One finding is enough for a loop over an array.
        if owner is hits[0][1]:
            pages.protect(span.start, len(span), Protection.READ_WRITE)
    protection, allocation = hits[-1]
    try:  # Only a write faults on a read-only page. On a closed one, it may have been a read.
        check(allocation, np.array([[address, address + 1]]), protection == Protection.READ)
    except KernelError as error:
        faults.stop_with(error)
    return True


def check(allocation: Allocation, ranges: np.ndarray, is_write: bool) -> None:
    """Report it if the host may not yet use these bytes. A caller that knows them can ask too."""
    for access, work in reversed(races.unfinished(allocation)):
        conflicts = is_write or access.verb != Verb.READS
        if conflicts and (overlap := first_overlap(ranges, access.where.ranges())):
            place, doing = here(), "reading" if access.verb == Verb.READS else "writing"
            error = KernelError(
                f"{place}: the host {'writes' if is_write else 'uses'} byte "
                f"{overlap[0] - allocation.address} of {allocation} in a race with {work.name} in "
                f"{work.stream.name}, which is asynchronous, and on a GPU may still be {doing} "
                f"it. That began at {work.place}. Synchronize with the stream, an event or the "
                "device first"
            )
            return report(error, ("host", place.line, work.place.line))


_handler = pages.FaultHandler(_on_fault)
