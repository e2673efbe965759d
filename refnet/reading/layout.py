"""Putting definitions into the rows of a listing, so that twins stand level."""

from collections.abc import Iterable, Sequence
from itertools import groupby, zip_longest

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
    cells = [
        {file: f"{FROM}{file}\n\n{joined(found)}" for file, found in _by_file(column)}
        for column in columns
    ]
    names = [{file.rpartition("/")[2] for file in column} for column in cells]
    shared = set.intersection(*names)

    def shared_first(file: str) -> tuple[bool, str]:
        name = file.rpartition("/")[2]
        # The helpers under tuned/device come after the kernels that call them.
        return "/device/" in file or name not in shared, "" if name not in shared else name

    ordered = ([column[file] for file in sorted(column, key=shared_first)] for column in cells)
    return list(zip_longest(*ordered, fillvalue=""))


def names_by_file(definitions: Iterable[Definition]) -> list[str]:
    return [f"{file}: {', '.join(d.name for d in found)}" for file, found in _by_file(definitions)]


def _by_file(definitions: Iterable[Definition]) -> list[tuple[str, list[Definition]]]:
    """The files in the order in which they first come, and each one's definitions in its order."""
    found = list(dict.fromkeys(definitions))
    files = list(dict.fromkeys(definition.file for definition in found))
    found.sort(key=lambda definition: (files.index(definition.file), definition.line))
    return [(file, list(group)) for file, group in groupby(found, lambda d: d.file)]
