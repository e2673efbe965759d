"""The host using pinned or managed memory that a stream may still be using.

Until the host waits for the stream, the pages that its work wrote are closed to the host, and those
that it read are read-only. So a premature access is a segmentation fault, which is caught here. An
access to some other byte of such a page is let through, for that one instruction.

A system call cannot be let through, since it fails with no fault to catch. So a page stays open if
a copy used only part of it, as the host may be reading a file into the rest. There the copied bytes
are held back, as on a GPU, and the host sees poison until it has waited.
"""

import atexit
import threading
from typing import NamedTuple

import numpy as np

from refnet.emulator.errors import KernelError
from refnet.emulator.frontends.device import faults, memory, pages, races
from refnet.emulator.frontends.device.memory import Allocation, Kind
from refnet.emulator.frontends.device.pages import Protection
from refnet.emulator.frontends.device.places import here
from refnet.emulator.frontends.device.ranges import (
    Listed,
    difference,
    first_overlap,
    rounded_in,
    rounded_out,
    union,
)
from refnet.emulator.machine.state import POISON, Verb
from refnet.emulator.tools.findings import report

MAX_RUNS = 1000  # of pages or of bytes in one allocation, since each takes time to set up
MAX_STEPS = 1100  # accesses that are let through one by one. A page has 1,024 floats.


class _Closed(NamedTuple):
    span: range
    protection: Protection
    allocation: Allocation


class _Held(NamedTuple):
    """Bytes in a page that stays open."""

    view: np.ndarray
    shown: bytes  # what the host sees there
    real: bytes
    allocation: Allocation


lock = threading.RLock()  # for all the device's state

_watched: set[Allocation] = set()
_closed: list[_Closed] = []
_held: list[_Held] = []
_steps = 0


def watch(allocation: Allocation) -> None:
    if pages.CAN_PROTECT and allocation.kind is not Kind.DEVICE:
        _watched.add(allocation)


def protect() -> None:
    """Keep the host from whatever unfinished work has used."""
    global _steps
    _steps = 0
    for allocation in list(_watched):
        accesses = [access for access, _ in races.unfinished(allocation)]
        if allocation.freed_at or not accesses:
            _watched.discard(allocation)
            continue
        writes = [access for access in accesses if access.verb != Verb.READS]
        _guard(allocation, writes, Protection.NONE)
        _guard(allocation, accesses, Protection.READ)
    if _closed:
        _handler.install()
        _close()


def _guard(allocation: Allocation, accesses: list[races.Access], protection: Protection) -> None:
    used = union([access.where.ranges() for access in accesses])
    covered = used
    if allocation.kind is not Kind.REGISTERED:  # It has its pages to itself.
        end = allocation.address + allocation.size
        by_kernels = union([a.where.ranges() for a in accesses if isinstance(a.where, Listed)])
        padding = np.array([[end, end + -end % pages.SIZE]])
        covered = union([used, padding, rounded_out(by_kernels, pages.SIZE)])
    whole_pages = rounded_in(covered, pages.SIZE)
    _closed.extend(_Closed(range(*run), protection, allocation) for run in whole_pages[:MAX_RUNS])

    for start, end in difference(used, whole_pages)[:MAX_RUNS] - allocation.address:
        view = allocation.data[start:end]
        real = view.tobytes()
        if protection == Protection.NONE:
            view.fill(POISON)
        _held.append(_Held(view, view.tobytes(), real, allocation))


def _close() -> None:
    for span, protection, _ in sorted(_closed, key=lambda closed: -closed.protection):
        pages.protect(span.start, len(span), protection)


@atexit.register
def _open() -> None:
    for span, _, _ in _closed:
        pages.protect(span.start, len(span), Protection.READ_WRITE)
    _closed.clear()
    _handler.uninstall()


def unprotect() -> None:
    """Open everything, as the device's own work needs. Report what the host has changed."""
    _open()
    changed = [held for held in _held if held.view.tobytes() != held.shown]
    places = [np.argmax(held.view != np.frombuffer(held.shown, np.uint8)) for held in changed]
    _deliver(_held.copy())
    for held, place in zip(changed, places, strict=True):
        address = held.view.ctypes.data + place
        check(held.allocation, np.array([[address, address + 1]]), True, "has by now written")


def _deliver(chosen: list[_Held]) -> None:
    for view, shown, real, _ in chosen:
        if view.tobytes() == shown != real:
            view[:] = np.frombuffer(real, np.uint8)
    delivered = set(map(id, chosen))
    _held[:] = [held for held in _held if id(held) not in delivered]


def _on_fault(address: int, context: int) -> bool:
    global _steps
    with lock:
        hits = [closed for closed in _closed if address in closed.span]
        if not hits:  # Another thread may have opened the page since.
            allocation = memory.holding(address)
            return allocation is not None and allocation.kind is not Kind.DEVICE
        allocation = hits[0].allocation
        # Only a write faults on a read-only page. On a closed one, it may have been a read.
        is_write = all(closed.protection == Protection.READ for closed in hits)
        try:
            is_harmless = not check(allocation, np.array([[address, address + 1]]), is_write)
        except KernelError as error:
            faults.stop_with(error)
            is_harmless = False

        _steps += 1
        if is_harmless and _steps < MAX_STEPS and pages.CAN_STEP:
            pages.protect(address & -pages.SIZE, pages.SIZE, Protection.READ_WRITE)
            pages.step(context, _close_again)
        else:  # One finding is enough for a loop over an array.
            for closed in [closed for closed in _closed if closed.allocation is allocation]:
                pages.protect(closed.span.start, len(closed.span), Protection.READ_WRITE)
                _closed.remove(closed)
            _deliver([held for held in _held if held.allocation is allocation])
        return True


def _close_again() -> None:
    with lock:
        _close()


def check(allocation: Allocation, ranges: np.ndarray, is_write: bool, verb: str = "") -> bool:
    """Whether the host may not yet use these bytes, which is then reported."""
    for access, work in reversed(races.unfinished(allocation)):
        conflicts = is_write or access.verb != Verb.READS
        if conflicts and (overlap := first_overlap(ranges, access.where.ranges())):
            place, doing = here(), "reading" if access.verb == Verb.READS else "writing"
            error = KernelError(
                f"{place}: the host {verb or ('writes' if is_write else 'uses')} byte "
                f"{overlap[0] - allocation.address} of {allocation} in a race with {work.name} in "
                f"{work.stream.name}, which is asynchronous, and on a GPU may still be {doing} "
                f"it. That began at {work.place}. Synchronize with the stream, an event or the "
                "device first"
            )
            report(error, ("host", place.line, work.place.line))
            return True
    return False


_handler = pages.FaultHandler(_on_fault)
