"""Putting definitions into the rows of a listing, so that twins stand level."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from refnet.reading.definitions import Definition
from refnet.reading.listing import FROM

Row = tuple[str, ...]


def joined(definitions: Iterable[Definition]) -> str:
    """The constants, and then the rest in this order."""
    found = list(definitions)
    constants = {d.code: None for d in sorted(found) if d.is_constant}  # A line may define two.
    parts = ["\n".join(constants), *(d.code for d in found if not d.is_constant)]
    return "\n\n\n".join(filter(None, parts))


def rows_from_other_files(columns: Sequence[Iterable[Definition]]) -> list[Row]:
    """A cell for each file, labelled with it. Files of one name share a row."""
    rows: dict[str, list[str]] = {}
    for place, column in reversed(list(enumerate(columns))):  # The kernels' files set the order.
        # The helpers under tuned/device come after the kernels that call them.
        for file, found in sorted(_by_file(column), key=lambda group: "/device/" in group[0]):
            name = file.rpartition("/")[2]
            if name in rows and rows[name][place]:  # Two folders have a file of this name.
                name = file
            rows.setdefault(name, [""] * len(columns))[place] = f"{FROM}{file}\n\n{joined(found)}"
    return list(map(tuple, rows.values()))


def names_by_file(definitions: Iterable[Definition]) -> list[str]:
    return [f"{file}: {', '.join(d.name for d in found)}" for file, found in _by_file(definitions)]


def _by_file(definitions: Iterable[Definition]) -> list[tuple[str, list[Definition]]]:
    """The files in the order in which they first come, and each one's definitions in its order."""
    found = list(dict.fromkeys(definitions))
    files = list(dict.fromkeys(definition.file for definition in found))
    found.sort(key=lambda definition: (files.index(definition.file), definition.line))
    return [(file, list(group)) for file, group in groupby(found, lambda d: d.file)]
