"""The parts of benchmarks/mutation, on a small scale."""

import numpy as np
import pytest

from benchmarks.mutation import language
from benchmarks.mutation.equivalence import agree, sweep
from benchmarks.mutation.kernels import OPERATIONS
from benchmarks.mutation.limits import Runaway, guarded
from benchmarks.mutation.mutator import mutants, sample
from benchmarks.mutation.verdicts import judge
from refnet.testing import list_cases

RMS_NORM = next(operation for operation in OPERATIONS if operation.layer == "rms_norm")


def small_cases(operation, dtype):
    cases = list_cases(operation.layer, dtype, operation.options, skip="many-rows", max_width=33)
    return [case for case in cases if case.size <= 5000]


def masked_sum(x, n_rows, n_cols):
    """A docstring is no statement to drop."""
    total = 0
    for col in range(n_cols):
        total += x[col] * (col < n_rows)
    return total


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
@pytest.mark.thorough
def test_the_originals_pass(operation, dtype):
    verdicts = judge(operation, operation.kernels, [], small_cases(operation, dtype)[::4])
    assert [alarm for alarm in verdicts.alarms if alarm[2] == "FAILED"] == []


def test_stray_reads_give_garbage_and_stray_writes_are_lost():
    buffer = language.contiguous(np.array([1.0, 2.0]))
    offsets = np.array([-1, 0, 1, 2, 9])
    language.store(buffer, offsets, np.full(5, 7.0), mask=offsets != 0)
    found = language.load(buffer, offsets, mask=offsets != 9, other=-1.0)
    assert found.tolist() == [language.GARBAGE, 1, 7, language.GARBAGE, -1]


@pytest.mark.parametrize(
    ("kind", "after", "result"),
    [
        ("operator", "total -= x[col] * (col < n_rows)", -3),
        ("operator", "total += x[col] * (col <= n_rows)", 7),
        ("off by one", "total += x[col] * (col < n_rows - 1)", 1),
        ("off by one", "range(n_cols - 1)", 3),
        ("constant", "total = 1", 4),
        ("dropped", "pass", 0),
        ("dropped", "total += x[col]", 7),
        ("exchanged", "total += x[col] * (col < n_cols)", 7),
    ],
)
def test_a_mutant_does_what_it_says(kind, after, result):
    (mutant,) = (m for m in mutants(masked_sum) if (m.kind, m.after) == (kind, after))
    assert mutant.function([1, 2, 4], 2, 3) == result
    assert masked_sum([1, 2, 4], 2, 3) == 3


def test_a_definition_is_never_dropped():
    dropped = [mutant.before for mutant in mutants(masked_sum) if mutant.after == "pass"]
    assert dropped == ["total += x[col] * (col < n_rows)"]


def test_the_sample_depends_only_on_the_seed():
    def drawn(seed):
        return list(map(str, sample(masked_sum, 10, seed)))

    assert drawn(0) == drawn(0) != drawn(1)


def test_an_endless_loop_is_stopped():
    def endless():
        while True:
            pass

    with pytest.raises(Runaway):
        guarded(endless, 0.02)()


def test_only_rounding_counts_as_agreement():
    x = np.array([1.0, -np.inf, np.nan])
    assert agree(x * (1 + 1e-13), x)
    assert not agree(x * (1 + 1e-8), x)
    assert not agree(np.nan_to_num(x), x)


def test_sampled_mutants_are_caught():
    sampled = sample(RMS_NORM.backward, 6)
    caught = judge(RMS_NORM, [RMS_NORM.backward], sampled, small_cases(RMS_NORM, "float32")).caught
    different, runaways = sweep(RMS_NORM, list(caught))
    assert len(caught) >= 3
    assert different.keys() == caught.keys()
    assert not runaways
