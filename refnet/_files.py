"""Writing a file so that a reader finds the old contents or the new, never a part."""

import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    path = path.resolve()  # write through a symbolic link instead of replacing it
    draft = path.with_name(f".refnet-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
