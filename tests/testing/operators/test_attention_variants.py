"""Grouped heads, windows and masks: a correct implementation passes, and each bug is named."""

import numpy as np
import pytest

from refnet.testing import check_implementation, list_cases
from tests.helpers import command

WINDOW = {"causal": True, "window": 5}

VARIANTS = ("grouped", "boolean-mask", "float-mask")


def attention(window=None, group_of=np.floor_divide, may_attend=True, empty=0, slides_on=False):
    """Each keyword after the window is a place where a fault goes in."""

    def forward(q, k, v, mask=None):
        if q.ndim == 4:
            group = q.shape[1] // k.shape[1]
            heads = group_of(np.arange(q.shape[1]), group) % k.shape[1]
            k, v = k[:, heads], v[:, heads]
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if mask is not None:
            is_boolean = mask.dtype == bool
            scores = np.where(mask == may_attend, scores, -np.inf) if is_boolean else scores + mask
        if window:
            query, key = np.indices(scores.shape[-2:])
            last = query if slides_on else np.minimum(query, key.max())
            scores = np.where((last - window < key) & (key <= last), scores, -np.inf)
        top = scores.max(-1, keepdims=True)
        e = np.exp(scores - top)
        return np.where(top == -np.inf, empty, e / e.sum(-1, keepdims=True)) @ v

    return forward


def check(forward, options=None, **keywords):
    cases = list_cases(
        "attention", options=options, include=VARIANTS, skip=["sizes", "many-rows"], max_width=70
    )
    kinds = ("random", "unequal", "offset", "nan", *VARIANTS) if options else VARIANTS
    cases = [case for case in cases if case.kind in kinds]
    return check_implementation("attention", forward, cases=cases, **keywords)


@pytest.mark.parametrize("options", [None, WINDOW])
def test_a_correct_implementation_passes(options):
    check(attention(options and 5), options, strict=True).assert_ok()


@pytest.mark.parametrize(
    ("fault", "options", "hint"),
    [
        ({"group_of": lambda head, group: head}, None, "heads that take turns"),
        ({"may_attend": False}, None, "an inverted mask"),
        ({"empty": np.nan}, None, "a query that sees none should give 0"),
        ({"window": 6}, WINDOW, "one key too long"),
        ({"window": 4}, WINDOW, "one key too short"),
    ],
)
def test_a_known_bug_is_named(fault, options, hint):
    report = check(attention(**fault), options)
    assert not report.ok
    assert hint in report.hints[0]


def test_a_window_that_slides_past_the_last_key_is_a_convention():
    report = check(attention(5, slides_on=True), WINDOW)
    report.assert_ok()
    assert list(report.conventions) == ["window past the keys"]


def test_the_variants_come_only_on_request():
    def cases(**keywords):
        return list_cases("attention", skip=["sizes", "many-rows"], max_width=3, **keywords)

    assert all(
        len(c.inputs) == 3 and c.inputs[0].shape[:-2] == c.inputs[1].shape[:-2] for c in cases()
    )
    added = {case.name for case in cases(include="grouped")} - {case.name for case in cases()}
    assert {name.split("-")[0] for name in added} == {"grouped"}
    with pytest.raises(ValueError, match="include has 'masks'; expected some of grouped, "):
        cases(include="masks")
    with pytest.raises(ValueError, match="include has 'grouped', but attention has no such case"):
        cases(include="grouped", sizes={"heads": 1})


def test_masks_go_through_an_export(tmp_path):
    flags = [
        "--include",
        "boolean-mask",
        "--skip",
        "sizes",
        "--skip",
        "many-rows",
        "--max-width",
        "3",
    ]
    assert command("export", "attention", tmp_path, *flags).exit_code == 0
    for may_attend, exit_code in ((True, 0), (False, 1)):
        for folder in filter(lambda path: path.is_dir(), tmp_path.iterdir()):
            inputs = map(np.load, sorted(folder.glob("input_*.npy")))
            with np.errstate(invalid="ignore"):
                np.save(folder / "output.npy", attention(may_attend=may_attend)(*inputs))
        assert command("verify", tmp_path, "--forward-only").exit_code == exit_code
