"""PTX kept on disk, since compiling a kernel takes far longer than emulating it.

A file's name is a hash of all that went into it, so a changed kernel finds no file and not an old
one. Its first line is a hash of the rest, so a damaged file is compiled again.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from refnet._files import write_atomically
from refnet.emulator import toolchain
from refnet.emulator.fingerprint import fingerprint


def cache_folder() -> Path:
    if folder := os.environ.get("REFNET_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refnet"


def cached_ptx(kernel: Any, signature: tuple[Any, ...]) -> str:
    source = fingerprint(kernel)
    if source is None:
        return toolchain.compile_to_ptx(kernel, signature)
    recipe = (source, [toolchain.spell(type_) for type_ in signature], toolchain.identity())
    path = cache_folder() / f"{_digest(repr(recipe).encode())}.ptx"

    with contextlib.suppress(OSError):
        stamp, _, stored = path.read_bytes().partition(b"\n")
        if stamp == _stamp(stored):
            return stored.decode()

    ptx = toolchain.compile_to_ptx(kernel, signature).encode()
    with contextlib.suppress(OSError):  # a folder that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _stamp(ptx) + b"\n" + ptx)
    return ptx.decode()


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _stamp(ptx: bytes) -> bytes:
    return f"// {_digest(ptx)}".encode()
