"""The files in a folder that people have put there."""

from collections.abc import Iterator
from pathlib import Path

_LEFT_BY_PROGRAMS = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def entries_of(folder: Path) -> list[Path]:
    """Its files and subfolders in order, less the hidden ones, such as Jupyter's checkpoints."""
    paths = sorted(folder.iterdir())
    return [p for p in paths if not p.name.startswith(".") and p.name not in _LEFT_BY_PROGRAMS]


def files_in(folder: Path) -> Iterator[Path]:
    """Those at any depth. A link to a folder is not followed."""
    for path in entries_of(folder):
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from files_in(path)
