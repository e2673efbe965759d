"""The notebooks' helpers, and what the exercises' checks say to answers that fall short."""

import json

import numpy as np
import pytest
from numba import cuda

import refnet
from refnet.compiler.availability import how_to_install
from refnet.emulator import emulate, profile
from tutorials import course, run


def check_of(notebook, exercise, **answer):
    """Run one exercise's own `with exercise():` block on this answer."""
    cells = json.loads(run.BY_NUMBER[notebook].read_text("utf-8"))["cells"]
    sources = [run.text_of(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    source = [source for source in sources if "with exercise():" in source][exercise - 1]
    names = {**vars(course), "emulate": emulate, "profile": profile, "WARP": 32, "TILE": 32}
    exec(source[source.index("with exercise():") :], names | answer)


def test_an_exercise_reports_and_lets_only_real_errors_through(capsys):
    for error in (NotImplementedError(), AssertionError("Too large.")):
        with course.exercise():
            raise error
    with course.exercise():
        pass
    assert capsys.readouterr().out == "Not solved yet.\nNot solved yet. Too large.\nSolved.\n"
    with pytest.raises(NameError), course.exercise():
        raise NameError


def test_the_course_refuses_the_simulator(monkeypatch):
    monkeypatch.setattr(refnet.cuda, "executor", lambda: "simulator")
    monkeypatch.setattr(course.logging.getLogger("refnet"), "setLevel", lambda level: None)
    with pytest.raises(RuntimeError, match="needs the emulator or a GPU"):
        course.start()


@pytest.mark.parametrize(
    ("threads", "verdict"),
    [
        (32, "Solved."),
        # Four threads, 8 columns apart, also touch 4 sectors a request, but use an eighth of each.
        (4, "Not solved yet. On average a request moves 4.0 sectors for 16 bytes"),
    ],
)
def test_the_columns_maxima_must_be_coalesced(capsys, threads, verdict):
    each = 32 // threads

    @cuda.jit
    def column_max(x, maxima):
        if cuda.threadIdx.x < threads:
            for col in range(cuda.threadIdx.x * each, (cuda.threadIdx.x + 1) * each):
                x_max = np.float32(-np.inf)
                for row in range(len(x)):
                    x_max = max(x_max, x[row, col])
                maxima[col] = x_max

    check_of(notebook=4, exercise=3, column_max=column_max)
    assert capsys.readouterr().out.startswith(verdict)


def test_a_transpose_that_reads_down_a_column_is_not_solved(capsys):
    @cuda.jit
    def transpose(x, y):
        j, i = cuda.grid(2)
        y[i, j] = x[j, i]

    check_of(notebook=5, exercise=2, transpose=transpose)
    # The read moves 32 sectors and the write 4.
    assert capsys.readouterr().out.startswith("Not solved yet. On average a request moves 18.0")


@pytest.mark.base
def test_an_answer_that_cannot_be_compiled_is_not_called_solved(capsys):
    check_of(notebook=13, exercise=3, lean_source="float h[16];")
    printed = capsys.readouterr().out
    assert printed.startswith("Not checked.")
    assert how_to_install() in printed


@pytest.mark.base
def test_the_tuned_kernels_are_left_out_with_the_command_that_installs_them(capsys):
    assert course.available_kernels() == ("plain",)
    assert how_to_install() in capsys.readouterr().out
