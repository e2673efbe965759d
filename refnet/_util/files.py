"""Writing files so that a reader finds the old contents or the new, never a part.

New contents go to a hidden temporary file in the same folder, which is then renamed. The writer
holds a lock on that file, and the system releases the lock if the writer is killed. So a temporary
file that nobody has locked is abandoned, and the next write to that folder deletes it.
"""

import errno
import os
import secrets
import stat
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from refnet._util.first_use import defer_interrupts

if sys.platform != "win32":
    import fcntl

Contents = bytes | Iterable[bytes | memoryview]  # the whole file, or one piece after another

MAX_LINKS = 40  # in one chain of symbolic links, as on Linux
LOCK_SECONDS = 2.0  # the longest wait for another writer
TEMPORARY = ".refnet-{}.tmp"


def write_atomically(path: Path, contents: Contents) -> None:
    """Replace a regular file in one step. A pipe or a device is written into instead."""
    with _errors_naming(path):
        if (descriptor := _descriptor_named_by(path)) is not None:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()  # What was printed earlier must come out first.
            # The shell may have sent it to a file, which opening the path again would truncate.
            with open(descriptor, "wb", closefd=False) as file:
                _write(file, contents)
        elif path.exists() and not path.is_file():
            with path.open("wb") as file:
                _write(file, contents)
        else:
            target = path.resolve()  # so that a symbolic link stays one
            replace_files(target.parent, {target.name: contents})


def replace_files(
    folder: Path, files: Mapping[str, Contents], remove: Collection[str] = ()
) -> None:
    """Give a folder these files, and then delete those that are named in `remove`, if they exist.

    Every file is written in full before any replaces an old one, so a failure in writing changes
    nothing. A symbolic link is replaced, and the file that it leads to is left alone.

    A file keeps its permissions. A new one takes those of a removed file with the same suffix, as
    when one file of weights replaces several.
    """
    outdated = [folder / name for name in remove if name not in files]
    for path in (*map(folder.joinpath, files), *outdated):
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "is a folder; expected a file or none", str(path))

    with ExitStack() as stack:
        old = {name: _predecessor(folder / name, outdated) for name in files}
        with _errors_naming(folder), _folder_lock(folder):
            _delete_abandoned(folder)
            new = {name: stack.enter_context(_temporary(folder, old[name])) for name in files}

        for name, file in new.items():
            with _errors_naming(folder / name):
                _write(file, files[name])
                file.flush()
                _copy_permissions(old[name], file)
                os.fsync(file.fileno())

        with defer_interrupts(), _folder_lock(folder):
            for name, file in new.items():
                file.close()  # Windows cannot rename an open file.
                os.replace(file.name, folder / name)
            for path in outdated:
                path.unlink(missing_ok=True)


def _write(file: BinaryIO, contents: Contents) -> None:
    file.writelines([contents] if isinstance(contents, bytes) else contents)


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """An error names the user's path, and not a temporary file."""
    try:
        yield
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


def _predecessor(path: Path, outdated: list[Path]) -> os.stat_result | None:
    candidates = (path, *(other for other in outdated if other.suffix == path.suffix))
    return next((candidate.stat() for candidate in candidates if candidate.exists()), None)


def _copy_permissions(old: os.stat_result | None, file: BinaryIO) -> None:
    if old is None or sys.platform == "win32":  # There a file inherits its folder's permissions.
        return
    mode = stat.S_IMODE(old.st_mode)
    if os.fstat(file.fileno()).st_gid != old.st_gid:
        try:
            os.fchown(file.fileno(), -1, old.st_gid)
        except OSError:  # We are not in the old file's group. Ours gets what all others had.
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    os.fchmod(file.fileno(), mode)


@contextmanager
def _temporary(folder: Path, old: os.stat_result | None) -> Iterator[BinaryIO]:
    """A new, locked file. If it is to replace another, only its owner can read it for now."""
    path = folder / TEMPORARY.format(secrets.token_hex(8))
    mode = 0o666 if old is None else 0o600
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if sys.platform != "win32":  # Windows lets nobody delete a file while it is open.
                with suppress(OSError):  # On a file system without locks, nothing is deleted.
                    fcntl.flock(file, fcntl.LOCK_EX)
            yield file
    finally:
        path.unlink(missing_ok=True)


def _delete_abandoned(folder: Path) -> None:
    for path in folder.glob(TEMPORARY.format("[0-9a-f]" * 16)):
        with suppress(OSError), ExitStack() as stack:  # It is in use, or it is another user's.
            if sys.platform != "win32":
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """Writers take turns to create and to rename their files, though they write at the same time.

    So none deletes a file that another has yet to lock, and two sets of files are never mixed.
    A turn is short. A lock that lasts is another program's, such as `flock`, and is not waited for.
    """
    deadline = time.monotonic() + LOCK_SECONDS
    with ExitStack() as stack:
        while time.monotonic() < deadline:
            try:
                _lock(folder, stack)
                break
            except (BlockingIOError, FileExistsError):
                time.sleep(0.002)
            except OSError:  # A folder that cannot be locked may still be written to.
                break
        yield


def _lock(folder: Path, stack: ExitStack) -> None:
    """Lock the folder until `stack` closes, or raise at once."""
    with ExitStack() as held:
        if sys.platform == "win32":
            # Windows deletes this file when it is closed, even if the process is killed.
            flags = os.O_CREAT | os.O_EXCL | os.O_TEMPORARY
            held.callback(os.close, os.open(folder / ".refnet.lock", flags))
        else:
            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may share it.
        stack.enter_context(held.pop_all())
