"""Replacing a library's private functions from a table, and putting them back.

The tables are in `numba/patches.py`, `numba/device_patches.py` and `triton/patches.py`. Nothing
else in refnet replaces any part of those libraries.
"""

import pkgutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from enum import Enum
from functools import wraps
from typing import Any, NamedTuple

from refnet._util.tracebacks import hide_own_frames

Function = Callable[..., Any]


class Patch(NamedTuple):
    """A call `target(...)` becomes `replacement(original, ...)`."""

    target: str  # a function, method or property, as "module:name" or "module:Class.name"
    replacement: Function
    when: Enum  # the time during which it is in force
    why: str


def apply(
    table: Iterable[Patch], when: Enum, only_if: Callable[[], object] | None = None
) -> ExitStack:
    """Put in force the rows for `when`. Closing the result, as a `with` block does, undoes them.

    Every thread sees a replaced attribute. So to confine a patch to one thread, give `only_if`:
    while it returns false, calls go straight to the original.
    """
    with ExitStack() as undo:  # If one target is missing, the rows before it are undone.
        for patch in table:
            if patch.when is when:
                owner, name = locate(patch.target)
                original = vars(owner)[name]
                undo.callback(setattr, owner, name, original)
                setattr(owner, name, _redirected(original, patch.replacement, only_if))
        return undo.pop_all()


def locate(target: str) -> tuple[object, str]:
    """The module or class that defines a target, and the target's name there."""
    module, _, path = target.partition(":")
    class_name, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{class_name}")
        vars(owner)[name]
    except (ModuleNotFoundError, AttributeError, KeyError) as error:
        raise RuntimeError(
            f"refnet has to replace {module}.{path}, which the installed version of that library "
            "lacks. Install refnet again, with its extra (cu13, cu12 or triton) if you use one. "
            "That chooses a version that has it"
        ) from error
    return owner, name


def _redirected(original: Any, replacement: Function, only_if: Callable[[], object] | None) -> Any:
    if isinstance(original, property):
        return original.getter(_redirected(original.fget, replacement, only_if))

    @hide_own_frames
    @wraps(original, updated=())  # The original may be a class, whose members are not to be copied.
    def redirect(*args: Any, **options: Any) -> Any:
        if only_if is None or only_if():
            return replacement(original, *args, **options)
        return original(*args, **options)

    return redirect
