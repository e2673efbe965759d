from collections import namedtuple
from types import ModuleType

import numpy as np
import pytest
from numba import cuda

from refnet.emulator import emulate, toolchain
from refnet.emulator.fingerprint import fingerprint


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """The kernels that get compiled, starting from an empty cache."""
    compiled, compile_to_ptx = [], toolchain.compile_to_ptx
    monkeypatch.setenv("REFNET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        toolchain, "compile_to_ptx", lambda *args: compiled.append(args) or compile_to_ptx(*args)
    )
    return compiled


def result_of(body="v + OFFSET", offset=1, factor=2, table=(0, 1), fields="low high", **options):
    """Defines a kernel anew, as a new process would, with a device function in another module."""
    library = ModuleType("library")
    vars(library).update(cuda=cuda, OFFSET=offset, TABLE=np.array(table))
    exec(f"@cuda.jit(device=True)\ndef helper(v): return {body}", vars(library))

    @cuda.jit(**options)
    def kernel(pair, out):
        out[0] = factor * library.helper(pair.low)

    out = np.zeros(1)
    emulate(kernel)[1, 1](namedtuple("Pair", fields)(1, 5), out)
    return out[0]


def test_the_same_kernel_is_compiled_once(compilations):
    assert [result_of(), result_of()] == [4, 4]
    assert len(compilations) == 1


def test_no_change_finds_old_code(compilations):
    assert result_of() == 4
    assert result_of(body="v - OFFSET") == 0
    assert result_of(offset=2) == 6
    assert result_of(factor=3) == 6
    assert result_of(fields="high low") == 12
    assert [result_of("TABLE[v]", table=(0, n)) for n in (7, 8)] == [14, 16]
    assert result_of(fastmath=True) == 4
    assert len(compilations) == 8


def test_another_toolchain_compiles_again(compilations, monkeypatch):
    result_of()
    monkeypatch.setattr(toolchain, "_installed", lambda: ("newer",))
    result_of()
    assert len(compilations) == 2


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", bytes.swapcase])
def test_a_damaged_file_is_replaced(damage, compilations, tmp_path):
    result_of()
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [result_of(), result_of()] == [4, 4]
    assert len(compilations) == 2


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REFNET_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert result_of() == 4


def test_a_kernel_that_calls_a_plain_function_is_not_cached():
    def overloaded_elsewhere():
        pass

    @cuda.jit
    def kernel():
        overloaded_elsewhere()

    assert fingerprint(kernel) is None
