"""Collecting a launch's faults, in place of stopping at the first."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from refnet._util.instrumentation import findings_so_far, sanitize
from refnet.emulator.errors import KernelError


class Findings(list[KernelError]):
    """Each different fault once, in the order in which they were found."""

    def __init__(self, on_finding: Callable[[Hashable, KernelError], object] | None = None) -> None:
        self._on_finding = on_finding
        self._errors: dict[Hashable, KernelError] = {}

    def _add(self, identity: Hashable, error: KernelError) -> None:
        if self._errors.setdefault(identity, error) is error:
            self.append(error)
            if self._on_finding:
                self._on_finding(identity, error)

    def __repr__(self) -> str:
        count = f"{len(self) or 'no'} finding{'s' * (len(self) != 1)}"
        return "\n".join((count, *(f"- {error}" for error in self)))


def report(error: KernelError, identity: Hashable) -> None:
    """Raise the error, unless findings are being collected. Faults of one identity count once."""
    if not (collectors := findings_so_far.get()):
        raise error from None
    for found in collectors:
        found._add(identity, error)


@contextmanager
def findings() -> Iterator[Findings]:
    """Inside the block, an emulated launch goes on after a fault, which is added to the result.

    A thread that is out of bounds reads zeros, and its store is dropped. A trap, a deadlock or an
    endless loop still ends its launch. Layers are emulated with the sanitizer on, as in
    `sanitize()`.
    """
    found = Findings()
    token = findings_so_far.set((*findings_so_far.get(), found))
    try:
        with sanitize():
            yield found
    finally:
        findings_so_far.reset(token)
