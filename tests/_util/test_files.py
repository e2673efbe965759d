import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from refnet._util.files import replace_files, write_atomically
from tests.helpers import python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_files_are_replaced_added_and_removed(tmp_path):
    replace_files(tmp_path, {"a": b"old", "b": b"old", "c": b"old"})
    replace_files(tmp_path, {"a": iter([b"ne", b"w"]), "d": b""}, remove=["a", "b", "absent"])
    assert contents_of(tmp_path) == {"a": b"new", "c": b"old", "d": b""}


@pytest.mark.parametrize("accident", [OSError(28, "No space"), MemoryError(), KeyboardInterrupt()])
def test_a_failure_in_the_last_file_leaves_all_the_old_ones(tmp_path, accident):
    def pieces():
        yield b"half"
        raise accident

    replace_files(tmp_path, old := {"a": b"1", "b": b"2", "c": b"3"})
    with pytest.raises(type(accident)):
        replace_files(tmp_path, {"a": b"new", "b": pieces()}, remove=["c"])
    assert contents_of(tmp_path) == old


def test_a_folder_in_the_way_is_found_before_anything_changes(tmp_path):
    (tmp_path / "b").mkdir()
    with pytest.raises(IsADirectoryError, match="is a folder"):
        replace_files(tmp_path, {"a": b"new", "b": b"new"})
    assert os.listdir(tmp_path) == ["b"]


def test_ctrl_c_between_two_renames_comes_after_both(tmp_path, monkeypatch):
    def replace(source, target, rename=os.replace):
        rename(source, target)
        if target.name == "a":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        replace_files(tmp_path, {"a": b"1", "b": b"2"})
    assert contents_of(tmp_path) == {"a": b"1", "b": b"2"}


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
@pytest.mark.parametrize("old_name", ["new.bin", "shard.bin"])
def test_permissions_are_kept_and_never_wider_meanwhile(tmp_path, mode, old_name):
    def pieces():
        yield b"secret"
        assert [path.stat().st_mode & 0o077 for path in tmp_path.glob(".*")] == [0]

    (tmp_path / old_name).touch()
    (tmp_path / old_name).chmod(mode)
    replace_files(tmp_path, {"new.bin": pieces()}, remove=["shard.bin"])
    assert (tmp_path / "new.bin").stat().st_mode & 0o777 == mode


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    write_atomically(tmp_path / "new", b"")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_the_next_write_deletes_what_a_killed_one_left(tmp_path):
    script = """if True:
        import os, pathlib, sys
        from refnet._util.files import write_atomically
        def pieces():
            yield bytes(100_000)
            os.kill(os.getpid(), 9)
        write_atomically(pathlib.Path(sys.argv[1]), pieces())
    """
    write_atomically(tmp_path / "step-1", b"old")
    python("-c", script, tmp_path / "step-1")
    assert sorted(map(len, contents_of(tmp_path).values())) == [3, 100_000]
    write_atomically(tmp_path / "step-2", b"new")
    assert contents_of(tmp_path) == {"step-1": b"old", "step-2": b"new"}


def test_a_write_in_progress_is_not_taken_for_abandoned(tmp_path):
    def pieces():
        yield b"slow "
        replace_files(tmp_path, {"a": b"quick", "b": b"quick"})
        yield b"writer"

    replace_files(tmp_path, {"a": b"slow", "b": pieces()})
    assert contents_of(tmp_path) == {"a": b"slow", "b": b"slow writer"}


def test_two_sets_of_files_are_never_mixed(tmp_path, monkeypatch):
    renamed = []

    def replace(source, target, rename=os.replace):
        rename(source, target)
        renamed.append(target.read_bytes())

    def save(number):
        replace_files(tmp_path, dict.fromkeys("abc", bytes([number])))

    monkeypatch.setattr(os, "replace", replace)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(20)))
    assert len(renamed) == 60
    assert renamed[0::3] == renamed[1::3] == renamed[2::3]


@posix_only
def test_another_programs_lock_on_the_folder_does_not_stop_a_write(tmp_path, monkeypatch):
    import fcntl

    monkeypatch.setattr("refnet._util.files.LOCK_SECONDS", 0.01)
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    write_atomically(tmp_path / "a", b"new")
    os.close(descriptor)
    assert contents_of(tmp_path) == {"a": b"new"}
