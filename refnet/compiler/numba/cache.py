"""PTX kept on disk, since compiling a kernel takes far longer than emulating it.

A file's name is a hash of all that went into it, so a changed kernel finds no file and not an old
one. Its first line is a hash of the rest, so a damaged file is compiled again.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from refnet._util.files import write_atomically
from refnet.compiler.notices import announce
from refnet.compiler.numba import toolchain
from refnet.compiler.numba.cache_key import cache_key
from refnet.compiler.numba.lock import compiler_lock


def cache_folder() -> Path:
    return Path(os.environ.get("REFNET_CACHE_DIR") or user_cache_path("refnet", appauthor=False))


@compiler_lock()  # If two threads want one kernel, the second waits and then finds its file.
def cached_ptx(
    kernel: Any, signature: tuple[Any, ...], cc: tuple[int, int], checked: bool = False
) -> str:
    key = cache_key(kernel, signature)
    if key is None:
        return toolchain.compile_to_ptx(kernel, signature, cc, checked)
    path = cache_folder() / f"{key}-sm_{cc[0]}{cc[1]}{'-checked' * checked}.ptx"

    with contextlib.suppress(OSError):
        checksum, _, stored = path.read_bytes().partition(b"\n")
        if checksum == _checksum(stored):
            return stored.decode()

    announce(kernel)
    ptx = toolchain.compile_to_ptx(kernel, signature, cc, checked).encode()
    with contextlib.suppress(OSError):  # a folder that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _checksum(ptx) + b"\n" + ptx)
    return ptx.decode()


def _checksum(ptx: bytes) -> bytes:
    return f"// {hashlib.sha256(ptx).hexdigest()}".encode()
