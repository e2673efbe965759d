"""The oracle and the emulator together, on the two examples and on faults planted in them."""

import json
import re
import runpy

import pytest
from scipy.special import softmax

from refnet.emulator import KernelError
from refnet.testing import check_implementation, list_cases
from tests.helpers import ROOT, python
from tests.peers.conftest import peer

# For each fault: the right code, the wrong code, the code on the line at fault, and the report.
FAULTS = {
    "triton": {
        "tail": ("columns < width", "columns <= width", "tl.load(", "out of bounds: .* 'x_ptr'"),
        "race": ("y_ptr + row * width", "y_ptr", "tl.store(", "of 'y_ptr' in a race with block"),
        "value": ('other=-float("inf")', "other=0.0", None, r"is 0.66523\d*; expected 0.66524"),
    },
    "cuda": {
        "tail": (
            "i < width; i += THREADS) y",
            "i <= width; i += THREADS) y",
            "y[i] =",
            "out of bounds",
        ),
        "race": ("    __syncthreads();\n", "\n", "of_warp[warp]", "of 'of_warp' in a race"),
        "value": ("x_max = -INFINITY", "x_max = 0", None, "does the maximum start at 0"),
    },
}


@pytest.fixture(
    params=[pytest.param(x, marks=[pytest.mark.nvidia] * (x == "cuda")) for x in FAULTS]
)
def language(request):
    if request.param == "triton":
        peer("triton")
    return request.param


def example(language):
    return ROOT / "examples" / f"{language}_softmax.py"


def small_cases(*widths):
    cases = list_cases("softmax", max_width=max(widths), skip=["many-rows", "sizes"])
    return [case for case in cases if case.width in widths]


@pytest.mark.thorough
def test_the_example_passes_every_case(language):
    result = python(example(language))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "softmax in float32, computing in float32, forward only: ok" in result.stdout


def test_the_example_passes_small_cases(language):
    forward = runpy.run_path(str(example(language)))["softmax"]
    check_implementation("softmax", forward, cases=small_cases(3, 33)).assert_ok()


@pytest.mark.thorough(fault=["race"])
@pytest.mark.parametrize("fault", ["tail", "race", "value"])
def test_a_planted_fault_is_reported(language, fault, tmp_path):
    right, wrong, at_fault, message = FAULTS[language][fault]
    source, planted = example(language).read_text("utf-8"), tmp_path / "planted.py"
    assert source.count(right) == 1
    planted.write_text(source.replace(right, wrong), "utf-8")
    names = runpy.run_path(str(planted))

    report = check_implementation("softmax", names["softmax"], cases=small_cases(3, 33))
    assert not report.ok
    assert re.search(message, str(report))
    if at_fault is None:
        assert "KernelError" not in str(report)
    else:
        lines = names.get("SOURCE", source).splitlines()
        [number] = [n for n, line in enumerate(lines, start=1) if at_fault in line]
        assert re.search(rf"KernelError: kernel softmax.*(:|line ){number}\b", str(report))


def test_each_fault_is_reported_once_and_the_other_cases_go_on():
    def forward(x):
        width = x.shape[-1]
        if width > 100:
            raise KernelError(f"kernel k: k.py:7: thread {width} reads element -{width} of 'x'")
        if width > 10:
            raise KernelError(f"kernel k: k.py:9: thread {width} reads element {width} of 'x'")
        return softmax(x, axis=-1) * (2 if width == 3 else 1)

    cases = list_cases("softmax", sizes={"rows": 2, "width": [2, 3, 31, 33, 127, 129]})
    report = check_implementation("softmax", forward, cases=cases)
    assert {o.case.width for o in report.failures} == {3, 31, 33, 127, 129}
    assert {o.case.width for o in report.outcomes if o.verdict == "ok"} == {2}

    text = str(report)
    assert text.count("Another fault") == 2
    assert "KernelError: kernel k: k.py:7: thread 127 reads element -127 of 'x'.\n" in text
    assert "KernelError: kernel k: k.py:9: thread 31 reads element 31 of 'x'.\n" in text
    assert "The result is 2 times the right one" in text
    assert "k.py:7: thread 129" in json.dumps(report.as_dict())


@pytest.mark.parametrize(("error", "is_a_limit"), [(ValueError, True), (KernelError, False)])
def test_a_kernels_fault_is_never_offered_as_a_limit_of_size(error, is_a_limit):
    def forward(x):
        if x.shape[-1] > 32:
            raise error("out of bounds")
        return softmax(x, axis=-1)

    report = check_implementation("softmax", forward, cases=small_cases(*range(1, 130)))
    assert "It fails only when" in report.hints[0]
    assert ("sizes=" in report.hints[0]) == is_a_limit
