import numpy as np
import pytest

from benchmarks.implementations import correct
from refnet.testing import Op, check_implementation, check_parity, list_cases
from refnet.testing.cases.kinds import KINDS, ON_REQUEST
from refnet.testing.operators import all_specs


def as_candidate(case):
    """refnet's NumPy back end in the case's own dtype."""
    layer = case.build().astype(case.dtype)
    train = bool(case.seed or case.mode)

    def backward(dy, *arguments, seed=None):
        _, cache = layer.forward(*arguments[: len(case.inputs)], train=train, seed=seed)
        dinputs, grads = layer.backward(dy, cache)
        return (*dinputs, *grads.values())

    return lambda *x, seed=None: layer(*x[: len(case.inputs)], train=train, seed=seed), backward


def one_of_each_kind(cases):
    return list({case.kind: case for case in cases if case.size < 600}.values())


@pytest.mark.parametrize("layer", all_specs())
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.exhaustive(dtype=["float32"])
def test_refnet_passes_its_own_cases(layer, dtype):
    widest = 4 if layer in ("tft", "variable_selection") else 33  # whose errors are slow to track
    for case in one_of_each_kind(list_cases(layer, dtype, max_width=widest, skip="many-rows")):
        check_implementation(layer, *as_candidate(case), cases=[case], strict=True).assert_ok()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layer", ["softmax", "log_softmax", "softmax_cross_entropy", "layer_norm", "rms_norm", "elu"]
)
def test_both_back_ends_meet_the_bound_for_blocked_sums_on_hard_cases(layer):
    for case in one_of_each_kind(list_cases(layer, max_width=33)):
        check_parity(case.build().astype("float32"), *case.inputs).assert_ok()


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        *(("softmax", {"axis": axis}) for axis in (0, 1, 2, -3)),
        ("softmax_cross_entropy", {"axis": 0, "ignore_label": 0, "normalization": "full"}),
        ("softmax_cross_entropy", {"class_weight": [1, 2, 0.5], "label_smoothing": 0.1}),
        ("layer_norm", {"normalized_shape": (2, 3), "eps": 0, "affine": False}),
        ("rms_norm", {"normalized_shape": 10}),
        *(
            ("reduction", {"op": op, "axis": first, "end_axis": last, "coeff": -2})
            for op, first, last in [("max", 0, 0), ("min", 1, 2), ("asum", -2, -1), ("sumsq", 1, 1)]
        ),
        *(("linear", {"axis": axis, "bias": False}) for axis in (0, 1, -2)),
        ("linear", {"in_features": 6, "out_features": 7}),
        ("embedding", {"num_embeddings": 3}),
        ("attention", {"causal": True, "query_offset": 1, "scale": 0.5}),
        ("grn", {"context_dim": 2, "activation": "relu", "affine": True}),
        ("grn", {"input_dim": 6, "output_dim": 4, "axis": 1}),
        ("variable_selection", {"variables": 2, "context_dim": 3}),
        ("tft", {"width": 4, "past_categorical": (3,), "static_numeric": 1, "horizon": 2}),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_options_are_kept_and_the_cases_fit_them(layer, options):
    cases = one_of_each_kind(list_cases(layer, options=options, max_width=33, skip="many-rows"))
    assert len(cases) > 1
    for case in cases:
        assert case.options.items() >= options.items()
        check_implementation(layer, *as_candidate(case), cases=[case], strict=True).assert_ok()


@pytest.mark.parametrize("options", [{}, {"axis": -1}, {"end_axis": 0}, {"axis": 1, "end_axis": 2}])
def test_a_reductions_row_lies_along_the_reduced_axes(options):
    cases = list_cases("reduction", options=options, max_width=33)
    for case in (case for case in cases if case.kind == "one-hot"):
        assert np.all(case.build()(case.inputs[0].astype(float)) == 64)


def test_names_are_unique_and_a_filter_or_a_second_listing_changes_no_case():
    everything = {case.name: case for case in list_cases("layer_norm")}
    some = list_cases("layer_norm", skip=["strided", "tiny"], max_width=64)
    assert len(everything) == len(list_cases("layer_norm")) > len(some)
    assert {case.kind for case in some} == {c.kind for c in everything.values()} - {
        "strided",
        "tiny",
    }
    assert max(case.width for case in some) == 64
    for case in (case for case in some if case.kind != "sizes" or case.name in everything):
        assert all(map(np.array_equal, case.arguments, everything[case.name].arguments))
        assert all(x.flags.c_contiguous for x in case.arguments)
    assert not np.array_equal(list_cases("layer_norm", seed=1)[0].dy, some[0].dy)


@pytest.mark.exhaustive
def test_every_kind_is_used():
    listings = [
        list_cases(layer, options=options, max_width=4099, huge=True)
        for layer, options in [
            *(
                (name, {})
                for name in ("layer_norm", "relu", "dropout", "embedding", "attention", "lstm")
            ),
            ("rotary", {}),
            *(("softmax_cross_entropy", {"ignore_label": label}) for label in (None, -1)),
            *(("reduction", {"op": op}) for op in ("max", "sum")),
            *((name, {}) for name in ("adam", "clip_grad_norm")),
        ]
    ]
    masked_product = Op(lambda a, b, mask: a * b * mask, "n, n, n:bool")
    listings += [list_cases(op, max_width=33) for op in (Op(np.sin, "n"), masked_product)]
    assert {case.kind for cases in listings for case in cases} == set(KINDS) - set(ON_REQUEST)


def test_a_huge_case_finds_an_offset_that_wraps(monkeypatch):
    def only_huge():
        return [case for case in list_cases("softmax", huge=True) if case.kind == "huge"]

    assert only_huge()[0].size > 2**31
    monkeypatch.setattr("refnet.testing.listing.HUGE", 2**19)
    monkeypatch.setattr("refnet.testing.verdicts.outcomes.COPIES_AT_ONCE", 3)
    softmax, cases = correct.softmax()[0], only_huge()
    check_implementation("softmax", softmax, cases=cases).assert_ok()

    def wrapping(x):
        return softmax(x.flat[np.arange(x.size) % 2**19].reshape(x.shape))

    report = check_implementation("softmax", wrapping, cases=cases)
    assert report.failures[0].worst.index[0] >= 2**19 // 4096


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": "softmx"}, "layer is 'softmx'; expected one of attention"),
        ({"dtype": "int8"}, "dtype is 'int8'; expected one of float16, bfloat16, float32"),
        ({"skip": ["stride"]}, "skip has 'stride'; expected some of random"),
        ({"options": {"dim": 1}}, "Softmax has no option 'dim'; expected some of axis"),
        ({"options": {"axis": "last"}}, "Softmax: axis is 'last'; expected an integer"),
        ({"max_width": 0}, "no case of softmax is left"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list_cases(**{"layer": "softmax"} | arguments)
