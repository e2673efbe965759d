"""Listings of a user's own code. It is already imported, so the objects say what each uses."""

import dis
import inspect
import sysconfig
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from refnet.cuda.twins import TWINS
from refnet.reading.definitions import Definition, file_of, find, reachable
from refnet.reading.layout import Row, joined, rows_from_other_files
from refnet.reading.listing import Listing

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def list_pair(function: Any, names: Sequence[str]) -> Listing:
    """A NumPy function and its twin, given either of them."""
    pairs = [pair for pair in TWINS.items() if function in pair]
    if not pairs:
        name = function.__name__
        raise ValueError(
            f"side_by_side: {name} has no twin, and is not one. "
            f"Put @refnet.cuda.implements({name}) above a function that launches its kernels"
        )
    return _listing(function.__name__, pairs[-1:], [], names)


def list_layer(layer: Any, names: Sequence[str]) -> Listing:
    """The pairs that a layer's methods run. A layer with none has its methods shown instead."""
    cls = layer if isinstance(layer, type) else type(layer)
    attributes: dict[str, Any] = {}
    for owner in (*reversed(cls.__mro__), *([] if layer is cls else [layer])):
        if not owner.__module__.startswith(("refnet.", "builtins")):
            attributes |= vars(owner)
    methods = [function for value in attributes.values() for function in _functions_in(value)]

    reached = list(methods)
    for function in reached:  # The list grows as the loop runs.
        if function not in TWINS and not _is_refnets(function):
            reached += [used for used in _used_by(function) if used not in reached]
    pairs = [(function, TWINS[function]) for function in reached if function in TWINS]
    if not methods:
        raise ValueError(f"side_by_side: {cls.__name__} has no methods of its own to show")
    return _listing(cls.__name__, pairs, methods, names)


def _listing(
    subject: str, pairs: Sequence[tuple[Any, Any]], methods: list[Any], names: Sequence[str]
) -> Listing:
    headings: Row = ("NumPy", "CUDA")
    roots = [[list(_definitions(function)) for function in pair] for pair in pairs]
    if not pairs or (names and {method.__name__ for method in methods}.issuperset(names)):
        headings = (subject,)
        roots = [[[found for method in methods for found in _definitions(method)]]]
    homes = {root.file for row in roots for cell in row for root in cell}

    if names:
        known = {d.name: d for row in roots for cell in row for d in reachable(cell)}
        for name in names:
            if name not in known:
                expected = f"one of {', '.join(known)}"
                raise ValueError(f"side_by_side: {subject} has no {name!r}; expected {expected}")
        roots = [_chosen(row, names) for row in roots]

    rows: list[Row] = []
    shown: list[list[Definition]] = [[] for _ in headings]
    for row in roots:
        cells = []
        for cell, column in zip(row, shown, strict=True):
            new = [found for found in reachable(cell) if found not in column]
            column.extend(new)
            cells.append(joined(found for found in new if found.file in homes))
        rows += [tuple(cells)] * any(cells)
    others = [[found for found in column if found.file not in homes] for column in shown]
    return Listing(headings, (*rows, *rows_from_other_files(others)))


def _chosen(row: list[list[Definition]], names: Sequence[str]) -> list[list[Definition]]:
    """The name of either function of a pair chooses both."""
    if len(row) == 2 and any(root.name in names for cell in row for root in cell):
        return row
    return [[found for found in reachable(cell) if found.name in names] for cell in row]


def _definitions(function: FunctionType) -> Iterator[Definition]:
    """The function's definition, or nothing if it is refnet's plumbing."""
    if _is_refnets(function):
        yield from filter(None, [find(file_of(function.__module__), function.__name__)])
        return
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        raise ValueError(
            f"side_by_side: Python kept no source for {function.__name__}, as happens at its "
            "prompt and with exec. Define it in a file or in a notebook's cell"
        ) from None

    def uses() -> list[Definition]:
        return [found for used in _used_by(function) for found in _definitions(used)]

    file = Path(function.__globals__.get("__file__") or "this notebook").name
    code = textwrap.dedent("".join(lines)).rstrip()
    yield Definition(file, first, function.__name__, code, uses)


def _is_refnets(function: FunctionType) -> bool:
    return (function.__module__ or "").startswith("refnet.")


def _used_by(function: FunctionType) -> list[FunctionType]:
    """The functions and kernels that it names, but for those of other people's libraries."""
    function = inspect.unwrap(function)
    instructions = list(_instructions(function.__code__))
    loaded = (step.argval for step in instructions if step.opname == "LOAD_GLOBAL")
    values = [function.__globals__.get(name) for name in loaded]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    attributes = [step.argval for step in instructions if step.opname in ATTRIBUTE_LOADS]
    for module in filter(inspect.ismodule, list(values)):  # as in `kernels.scale[grid](x)`
        values += [vars(module).get(name) for name in attributes]

    def is_wanted(used: FunctionType) -> bool:
        packages = {(f.__module__ or "").partition(".")[0] for f in (function, used)}
        is_installed = used.__code__.co_filename.startswith((*LIBRARIES, "<frozen"))
        return len(packages) == 1 or _is_refnets(used) or not is_installed

    found = (used for value in values for used in _functions_in(value))
    return list(dict.fromkeys(filter(is_wanted, found)))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _functions_in(value: Any) -> list[FunctionType]:
    """The Python function behind a kernel, a cache or a partial, or those in a table of them."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [function for part in parts if callable(part) for function in _functions_in(part)]
    if isinstance(value, partial):
        return _functions_in(value.func)
    if not callable(value) or isinstance(value, type):
        return []
    function = inspect.unwrap(getattr(value, "py_func", value))
    return [function] if isinstance(function, FunctionType) else []
