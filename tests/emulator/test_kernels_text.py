"""Text that comes from a kernel is shown as text. Neither a terminal nor a browser obeys it."""

import runpy
import traceback

import numpy as np
import pytest
from numba import cuda

from refnet.emulator import KernelError, emulate, load_cuda, load_ptx, profile
from tests.peers.conftest import peer

CLEAR, SHOWN = "\x1b[2J", r"\x1b[2J"  # the escape that clears a terminal, and how it is to appear


def assert_is_shown(text):
    assert SHOWN in text
    assert text.replace("\n", "").isprintable()


def assert_raises_and_shows(exception, function, *args):
    with pytest.raises(exception) as raised:
        function(*args)
    assert_is_shown("".join(traceback.format_exception_only(raised.value)))


@pytest.mark.nvidia
def test_printf_keeps_newlines_tabs_and_letters_but_no_control_character(capsys):
    kernel = load_cuda(r"""__global__ void talk(const char* text) {
        printf("\033[2J|%s|%c%c%c|\té\n", text, 7, 0x9b, '\r');
        printf("%c", 27);
        printf("[2J");
    }""")
    text = "\x1b]0;title\x07 \x9b \u202e \x7f\b 日本\u00a0語\0"
    emulate(kernel)[1, 1](np.frombuffer(text.encode(), np.int8))
    assert capsys.readouterr().out == (
        "\\x1b[2J|\\x1b]0;title\\x07 \\x9b \\u202e \\x7f\\x08 日本\u00a0語|"
        "\\x07\\x9b\\r|\té\n\\x1b[2J"
    )


def test_numbas_print(capsys):
    emulate(cuda.jit(lambda: print("a\t\x1b[2J", 1)))[1, 1]()
    assert capsys.readouterr().out == f"a\t{SHOWN} 1\n"


@pytest.mark.filterwarnings("ignore:.*debug=True")
def test_numbas_exception():
    @cuda.jit(debug=True, opt=False)
    def complain():
        raise ValueError("\x1b[2J")

    assert_raises_and_shows(ValueError, emulate(complain)[1, 1])


def test_tritons_print_and_assertion(capsys):
    triton, tl = peer("triton"), peer("triton.language")

    @triton.jit
    def talk(x):
        tl.device_print("\r", tl.load(x))
        tl.device_assert(tl.load(x) > 0, "\x1b[2J")

    with pytest.raises(KernelError) as raised:
        emulate(talk)[(1,)](np.zeros(1, np.int32), num_warps=1, debug=True)
    assert_is_shown(str(raised.value))
    assert "\\r: 0\n" in capsys.readouterr().out


def test_names_and_lines_of_source_in_a_fault_and_in_a_profile(tmp_path):
    try:
        path = tmp_path / f"{CLEAR}.py"
        path.write_text(f"def kernel(x):\n    x[cuda.grid(1)] = 1  # <b>{CLEAR}\n")
    except OSError:
        pytest.skip("this file system does not allow such a name")
    function = runpy.run_path(path, {"cuda": cuda})["kernel"]
    function.__name__ = f"<i>{CLEAR}"
    kernel = emulate(cuda.jit(function))

    with profile() as counts:
        kernel[1, 1](np.zeros(1))
        assert_raises_and_shows(KernelError, kernel[1, 2], np.zeros(1))
    assert_raises_and_shows(TypeError, kernel[1, 1])
    for table, tag in ((counts, "b"), (counts.resources(), "i")):
        assert_is_shown(repr(table))
        assert_is_shown(table._repr_html_())
        assert f"&lt;{tag}&gt;" in table._repr_html_()


@pytest.mark.nvidia
def test_a_cuda_kernels_name_and_assertion():
    source = f'__global__ void k(int* x) {{ assert(*x && "{CLEAR}"); }}'
    kernel = load_cuda(source, f"k /* {CLEAR} */")
    assert_is_shown(repr(kernel))
    assert_raises_and_shows(TypeError, emulate(kernel)[1, 1])
    assert_raises_and_shows(KernelError, emulate(kernel)[1, 1], np.zeros(1, np.int32))


@pytest.mark.nvidia
def test_source_that_does_not_compile():
    source = f"__global__ void k() {{ mistake; }} // {CLEAR}"
    assert_raises_and_shows(KernelError, load_cuda, source)
    assert_raises_and_shows(KernelError, load_ptx, f".version 8.0\n{CLEAR}")

    linking = cuda.jit(lambda: None, link=[cuda.CUSource(source)])
    assert_raises_and_shows(KernelError, emulate(linking)[1, 1])
