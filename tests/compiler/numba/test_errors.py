"""What a student sees when a kernel does not compile."""

import pickle
import re
import runpy
import textwrap
import traceback

import numpy as np
import pytest
from numba.core.errors import TypingError

from refnet import Layer
from refnet.compiler.availability import has_numba_cuda
from refnet.compiler.numba.errors import shorten
from refnet.cuda import implements, kernel_tools
from refnet.emulator import KernelError, emulate
from tests.helpers import python

HEAD = """\
import math, random
import numpy as np
from numba import cuda, float32
TILE, SCALES, WEIGHTS, options = 16, [1.0, 2.0], np.ones(4), random.Random()
def helper(v): return v
@cuda.jit(device=True)
def forgetful(v): v * 2
@cuda.jit
def kernel(x, m, n):
    total = 0.0
"""
LINE = HEAD.count("\n") + 1
ARGUMENTS = np.ones(4, np.float32), np.ones((4, 4), np.float32), 2

# A faulty line, and some words of its remedy.
KNOWN = {
    'print(f"n is {n}")': 'print("i is", i)',
    'print(f"{x[0]:.2f}")': "cannot build strings",
    'print("n is %d" % n)': "cannot build strings",
    "print(x)": "one element at a time",
    'print(n, end="")': "Leave out end=",
    "x[cuda.threadIdx] = 1": "cuda.threadIdx.x",
    "x[cuda.blockIdx.x * cuda.blockDim] = 1": "Choose one with .x",
    "x[threadIdx.x] = 1": "Write cuda.threadIdx.",
    "x[cuda.threadidx.x] = 1": "Did you mean threadIdx?",
    "cuda.synchronize()": "cuda.syncthreads()",
    "i, j = cuda.grid(1)": "i, j = cuda.grid(2)",
    "cuda.shared.array((TILE, TILE + 1), float32)": "PADDED = TILE + 1",
    "cuda.local.array(dtype=float32, shape=n)": "must be a constant",
    "cuda.shared.array(TILE)": "type of the elements",
    "cuda.shared(TILE, float32)": "cuda.shared.array(shape, dtype)",
    "return x[0]": "cannot return a value",
    "x[0] = forgetful(n)": "give that function a return",
    "x[n / 2] = 1": "Divide with //",
    "x[0, 1] = 1": "is 1-D, and it is given 2 indices",
    "n[0] = 1": "indexes a single number",
    "x[0] = x.shape[1]": "fewer axes",
    "WEIGHTS[0] = 1": "read-only",
    "x[0] = n < x.shape": "One side is a tuple",
    "cuda.atomic.add(x[0], 1)": "array and the index separately",
    "cuda.atomic.add(x[0],x[1] * max(n, 1))": "array and the index separately",
    "cuda.atomic.add(x[0], 0, 1)": "array and the index separately",
    "x[1:3] = x[0:2]": "one number at a time",
    "x[0] = x.astype(np.float64)[0]": "one number at a time",
    "cuda.atomicAdd(x, 0, 1)": "Write cuda.atomic.add",
    "cuda.atomic.add(m, 0, 1)": "The array is 2-D",
    "for i in range(x.shape): pass": "range takes integers",
    "x[0] = np.where(n > 0, x[0], 0)": "a if condition else b",
    "x[0] = np.zeros(4)[0]": "cannot allocate",
    "cuda.device_array(4)": "cannot allocate",
    "x[0] = np.exp(x[0])": "Use math.exp",
    "x[0] = np.abs(x[0])": "own abs",
    "x[0] = np.clip(x[0], 0, 6)": "min(max(",
    "x[0] = m[0].max()": "one number at a time",
    "x[0] = m[0] @ x": "one number at a time",
    "x *= 2": "one number at a time",
    "total += m[0]": "one number at a time",
    "x[0] = math.exp(x)": "one number at a time",
    "x[0] = m[0]": "right side is an array",
    "for i in range(n): m[i] = total; total = x": "total is a number in one place",
    "x[0] = x[0].astype(np.int32)": "calling its new type",
    "x[0] = helper(n)": "helper is an ordinary Python function",
    "forgetful[1, 1](n)": "cannot launch another",
    "x[0] = x.size()": "not a function",
    "cuda.shfl_down_sync(x[0], 1)": "0xFFFFFFFF",
    "x[0] = math.max(n, 0)": "own max",
    "x[0] = math.rsqrt(n)": "1 / math.sqrt",
    "x[0] = sqrt(n)": "write math.sqrt",
    "x[0] = totall": "Did you mean total?",
    "x[0] = x[0] ^ 2": "A power is **",
    "count += 1": "Give count a value",
    "x[0] = sum(v for v in x)": "no lists",
    "v = [0.0, 1.0]; v[0] = n; x[0] = v[0]": "no lists",
    "global TILE; TILE = 1": "cannot change a global",
    "x[0] = SCALES[0]": "global list",
    "x[0] = options.gauss_next": "Python object such as options",
    "import math": "Move the import",
}
# Each target compiles the other's line, which then fails on the emulator.
KNOWN |= {"random.random()": "on the host"} if has_numba_cuda() else {"breakpoint()": "simulator"}

# Each of these resembles a known mistake, whose remedy would be wrong. Numba's words remain.
UNKNOWN = {
    'cuda.shared.array(TILE, dtype="int33")': "Invalid NumPy dtype specified: 'int33'",
    "cuda.shared.array(float32, TILE)": ">>> array(class(float32), Literal[int](16))",
    "cuda.shfl_down_sync(0xFFFFFFFF, x[0])": "delta",
    "x[0] = x[0] >> 1": ">>> rshift(float32, Literal[int](1))",
    "x[0] = x.length": "Unknown attribute 'length'",
    "a, b, c = m.shape": "expected 3, got 2",
    "x[0] = forgetful(n, n)": "too many positional arguments",
    "cuda.grid(n)": "RequireLiteralValue",
}


@pytest.fixture
def error_of(tmp_path):
    def compile_and_catch(source, launch=emulate):
        (file := tmp_path / "student.py").write_text(source)
        with pytest.raises(Exception, match=r"does not compile|Unknown attribute") as raised:
            launch(runpy.run_path(str(file))["kernel"])[1, 1](*ARGUMENTS)
        return raised.value

    return compile_and_catch


def printed(error):
    """As Python prints it for a launch at the top of a program."""
    return "".join(traceback.format_exception(error)).splitlines()


@pytest.mark.parametrize("line", [*KNOWN, *UNKNOWN])
def test_the_message_has_the_line_and_only_a_right_remedy(line, error_of, tmp_path):
    error = error_of(f"{HEAD}    {line}\n")
    title, place, code, cause, *_, advice = str(error).splitlines()
    assert (title, code) == ("kernel does not compile.", f"    {line}")
    assert place == f'  File "{tmp_path / "student.py"}", line {LINE}, in kernel'
    assert cause.startswith("Cause: ")
    if line in KNOWN:
        assert advice.startswith("Remedy: ")
        assert KNOWN[line] in advice
    else:
        assert UNKNOWN[line] in str(error)
        assert advice.endswith("NUMBA_FULL_TRACEBACKS=1.")
    assert len(printed(error)) <= 13


DEVICE_FUNCTIONS = """\
from numba import cuda
@cuda.jit(device=True)
def inner(v):
    return {}
@cuda.jit(device=True)
def outer(v):
    return inner(v) + 1
@cuda.jit
def kernel(x, m, n):
    {}
    x[0] = outer(n)
"""


@pytest.mark.parametrize("fault", ["undefined", "v[0]", "v.nothing", "cuda.nothing"])
def test_a_fault_in_a_device_function_is_followed_there(fault, error_of):
    message = re.sub(r'File ".*", ', "", str(error_of(DEVICE_FUNCTIONS.format(fault, "pass"))))
    assert message.splitlines()[1:5] == [
        "  line 11, in kernel: x[0] = outer(n)",
        "  line 7, in outer: return inner(v) + 1",
        "  line 4, in inner",
        f"    return {fault}",
    ]


def test_a_call_that_compiles_but_cannot_run_has_its_line_too(tmp_path):
    line = "breakpoint()" if has_numba_cuda() else "x[0] = random.random()"
    (file := tmp_path / "student.py").write_text(f"{HEAD}    {line}\n")
    with pytest.raises(KernelError, match=re.escape(f"student.py:{LINE} `{line}`")):
        emulate(runpy.run_path(str(file))["kernel"])[1, 1](*ARGUMENTS)


def test_of_two_faults_the_line_and_the_cause_are_of_the_same_one(error_of):
    message = str(error_of(DEVICE_FUNCTIONS.format("v.second", "x.first")))
    assert "    x.first\nCause: Unknown attribute 'first'" in message
    assert "second" not in message


def test_a_line_that_numba_does_not_give_is_not_guessed(error_of):
    message = str(error_of(f"{HEAD}    with open('log') as f: pass\n"))
    assert re.search(r'student.py", (line 11, )?in kernel\n(    with .*\n)?Cause: ', message)


def test_the_error_is_still_numbas_and_has_only_the_programs_frames(error_of):
    error = error_of(f"{HEAD}    x[cuda.threadIdx] = 1  # \x1b[2J\n", kernel_tools().launch)
    assert isinstance(error, TypingError)
    assert "found for signature:\n \n >>> setitem(array(float32, 1d, C), Dim3, " in str(error)
    assert r"# \x1b[2J" in str(error)
    assert {frame.filename for frame in traceback.extract_tb(error.__traceback__)} == {__file__}
    assert str(pickle.loads(pickle.dumps(error))).count("Remedy") == 1

    launch, message = error._render_traceback_()  # which IPython shows
    assert "in compile_and_catch: launch(" in launch
    assert message == f"TypingError: {error}"


def test_a_layer_adds_none_of_refnets_frames_to_it(error_of):
    def formula(x):
        return x

    @implements(formula)
    def twin(x):
        raise error_of(f"{HEAD}    x[cuda.threadIdx] = 1\n")

    class Own(Layer):
        def forward(self, x):
            return self.backend.run(formula, self.take_input(x)), None

    with pytest.raises(TypingError) as caught:
        Own().on("cuda").forward(np.ones(3))
    assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}


def test_numbas_switch_gives_everything_and_a_gpus_error_is_shortened_afterwards(
    error_of, monkeypatch
):
    monkeypatch.setenv("NUMBA_FULL_TRACEBACKS", "1")
    error = error_of(f"{HEAD}    x.nothing\n")
    assert "Failed in cuda mode pipeline" in str(error)
    assert any("typeinfer.py" in line for line in printed(error))

    monkeypatch.delenv("NUMBA_FULL_TRACEBACKS")
    shorten(error)  # as the launcher does on a GPU, where Numba compiles without refnet's patches
    assert "    x.nothing\nCause: Unknown attribute 'nothing'" in str(error)


def test_an_unchanged_program_gets_the_short_error_at_a_launch_and_at_a_signature(tmp_path):
    program = """
        import traceback
        for attempt in (
            lambda: kernel[1, 1](np.ones(1), 1, 1),
            lambda: kernel.forall(1)(np.ones(1), 1, 1),
            lambda: cuda.jit("void(float32[:], int32, int32)")(kernel.py_func),
        ):
            try:
                attempt()
            except Exception:
                print(traceback.format_exc(), end="=====")
    """
    (file := tmp_path / "student.py").write_text(f"{HEAD}    return n\n{textwrap.dedent(program)}")
    *errors, _ = python("-m", "refnet", "run", file).stdout.split("=====")
    assert [error.count("  File ") for error in errors] == [3, 3, 4]  # `jit` has a frame of its own
    assert all("    return n\nCause: " in error and "\nRemedy: " in error for error in errors)
