"""Writing a file so that a reader finds the old contents or the new, never a part."""

import os
import secrets
import shutil
import sys
from pathlib import Path

MAX_LINKS = 40  # in one chain of symbolic links, as on Linux


def write_atomically(path: Path, contents: bytes) -> None:
    """Replace a regular file in one step. A pipe or a device is written into instead."""
    try:
        if (descriptor := _descriptor_named_by(path)) is not None:
            _write_to_descriptor(descriptor, contents)
        elif path.exists() and not path.is_file():
            path.write_bytes(contents)
        else:
            _replace(path.resolve(), contents)  # resolved, so that a symbolic link stays one
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _descriptor_named_by(path: Path) -> int | None:
    """The open file that a path such as /dev/stdout or /dev/fd/63 stands for."""
    descriptors = Path("/dev/fd").resolve()
    for _ in range(MAX_LINKS):
        if path.name.isdecimal() and path.parent.resolve() == descriptors:
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _write_to_descriptor(descriptor: int, contents: bytes) -> None:
    """The shell may have sent it to a file, which opening the path again would truncate."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()  # what was printed earlier must come out first
    with open(descriptor, "wb", closefd=False) as file:
        file.write(contents)


def _replace(path: Path, contents: bytes) -> None:
    temporary = path.with_name(f".refnet-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
