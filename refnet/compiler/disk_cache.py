"""Compiled code kept on disk, since compiling a kernel takes far longer than emulating it.

A file's name is a hash of all that went into it, so changed source never finds an old file.
Its first line is a hash of the rest, so a damaged file is compiled again.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from refnet._util.files import write_atomically


def cache_folder() -> Path:
    return Path(os.environ.get("REFNET_CACHE_DIR") or user_cache_path("refnet", appauthor=False))


def cached(
    name: str, build: Callable[[], bytes], is_current: Callable[[bytes], bool] = lambda code: True
) -> bytes:
    """`is_current` is for what a name cannot cover, such as the headers that a source includes."""
    path = cache_folder() / name
    with contextlib.suppress(OSError):
        checksum, _, stored = path.read_bytes().partition(b"\n")
        if checksum == _checksum(name, stored) and is_current(stored):
            return stored

    code = build()
    with contextlib.suppress(OSError):  # a folder that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _checksum(name, code) + b"\n" + code)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    """It covers the name too, so that one file cannot stand in for another."""
    return f"// {hashlib.sha256(name.encode() + code).hexdigest()}".encode()
