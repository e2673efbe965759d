"""Status 1 means that the user's code is wrong, so no trouble of refnet's own may end in it."""

import inspect
import sys
import tracemalloc

import pytest
from scipy import special

import refnet
from refnet.testing import Case, check_implementation, list_cases
from refnet.testing.cases.kinds import KINDS
from refnet.testing.operators import all_specs
from tests.helpers import command

NOT_SIZES = ("weight_init", "bias_init", "class_weight", "seed", "ignore_label")
NOT_SIZES += ("query_offset", "window", "padding_idx")  # which allocate nothing
SIZES = [
    (name, option)
    for name in all_specs()
    for option, parameter in inspect.signature(refnet.LAYERS[name]).parameters.items()
    if "int" in str(parameter.annotation) and option not in NOT_SIZES
]


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))  # `refnet check` adds to it


@pytest.mark.parametrize(("layer", "option"), SIZES)
@pytest.mark.parametrize("size", [10**8, 10**400], ids=["large", "absurd"])
def test_every_oversize_option_is_refused_before_it_is_allocated(layer, option, size):
    value = (size,) if option.endswith("categorical") else size
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="the limit is"):
            list_cases(layer, options={option: value})
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_options_may_be_too_large_for_only_some_cases():
    options = {"quantiles": [0.5] * 1100}
    with pytest.raises(ValueError, match='an array of its "many-rows" case'):
        list_cases("quantile_loss", options=options, max_width=3)
    assert list_cases("quantile_loss", options=options, max_width=3, skip="many-rows")


@pytest.mark.parametrize(
    "line",
    [
        "check linear numpy:dot --option in_features=100000 --option out_features=100000",
        "check layer_norm numpy:dot --option normalized_shape=(100000,100000)",
        "export embedding cases --option num_embeddings=1000000000000",
        "profile linear --option out_features=1000000000000",
        "profile linear --shape 1048576,2 --option out_features=1000000",
        "profile grn --shape 4096,8 --option hidden_dim=100000",
        "profile quantile_loss --shape 1,16000000",
        "bench lstm --shape 32,16384",
        "bench attention --shape 268435456,1",
    ],
)
def test_a_command_exits_with_2_and_states_the_limit(line, tmp_path, monkeypatch, launches):
    monkeypatch.chdir(tmp_path)
    done = command(*line.split())
    assert (done.exit_code, "the limit is" in done.output) == (2, True), done.output
    assert (launches, list(tmp_path.iterdir())) == ([], [])


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "error: out of memory"),
        (ZeroDivisionError(), "error: refnet itself failed"),
        (BrokenPipeError(32, "Broken pipe"), ""),
        (SystemExit(1), ""),
    ],
)
@pytest.mark.parametrize("line", ["check tanh numpy:tanh --max-width=1", "parity tanh"])
def test_a_failure_inside_refnet_exits_with_2(line, error, message, monkeypatch):
    monkeypatch.setattr(refnet.Tanh, "forward", raising(error))
    done = command(*line.split())
    assert (done.exit_code, message in done.output) == (2, True)


def test_refnets_lack_of_memory_for_a_huge_case_is_no_verdict(monkeypatch):
    monkeypatch.setattr("refnet.testing.listing.HUGE", 2**58)  # more than any machine can address
    others = [f"--skip={kind}" for kind in KINDS if kind != "huge"]
    done = command("check", "tanh", "numpy:tanh", "--huge", *others)
    assert (done.exit_code, "refnet could not hold its own arrays" in done.output) == (2, True)


@pytest.mark.parametrize("step", ["Case.laid_out", "to_host"])
def test_lack_of_memory_is_blamed_on_whoever_allocates(step, monkeypatch):
    cases = list_cases("sigmoid", max_width=2)
    report = check_implementation("sigmoid", raising(MemoryError()), cases=cases)
    assert "forward raised MemoryError" in str(report)
    assert "running out of memory" in report.hints[0]

    if step == "to_host":
        monkeypatch.setattr("refnet.testing.verdicts.candidates.to_host", raising(MemoryError()))
    else:
        monkeypatch.setattr(Case, "laid_out", raising(MemoryError()))
    with pytest.raises(MemoryError, match="refnet could not hold"):
        check_implementation("sigmoid", special.expit, cases=cases)
