"""Each of the course's puzzles is solved by its solution, and not by its starter."""

from functools import partial

import pytest

from refnet.puzzles import PUZZLES
from refnet.puzzles.handouts import without_solutions
from tests.puzzles.notebooks import ANSWERS, solve_of, with_triton

FAULTY_STARTERS = {
    "mend_the_index": ("values", "is never written"),
    "mend_the_race": ("sanitizer", "in a race"),
    "mend_the_barrier": ("sanitizer", "barrier"),
    "mend_the_variance": ("values", "where the mean is large"),
}


def test_the_notebooks_set_every_puzzle_in_order():
    assert [name for name in ANSWERS if name != "twins"] == list(PUZZLES)
    assert len(PUZZLES) >= 24


@pytest.mark.parametrize("name", PUZZLES)
def test_the_solution_passes(name, tmp_path):
    with_triton(name)
    result = PUZZLES[name].check(solve_of(name, tmp_path))
    assert (result.ok, result.score) == (True, 1), result


@pytest.mark.parametrize("name", FAULTY_STARTERS)
def test_a_kernel_to_mend_has_the_fault_that_its_hint_names(name, tmp_path):
    reason, words = FAULTY_STARTERS[name]
    result = PUZZLES[name].check(solve_of(name, tmp_path, partial(without_solutions, stub="")))
    assert result.as_dict()["failed"] == [reason]
    assert words in str(result)
