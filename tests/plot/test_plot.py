from dataclasses import replace

import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

import refnet
from refnet import plot
from refnet.emulator import KernelError
from refnet.emulator.tools.profiler import Profile, Request
from refnet.testing import check_activations

NAME = r"$\oops$"  # as mathematics, this would not draw


def traced(space, *address_lists):
    threads = np.arange(len(address_lists[0]))
    trace = [Request(NAME, space, "reads", 0, threads, np.array(a), 4) for a in address_lists]
    return Profile(trace=trace)


def with_a_wrong_child():
    model = refnet.Sequential(refnet.Tanh())
    report = check_activations(model, ([1.0],), {"0": [2.0]})
    return replace(report, layers=(replace(report.layers[0], label=NAME),))


ARGUMENTS = {
    "activation_errors": (with_a_wrong_child(),),
    "error_growth": ([10, 100], {NAME: [1e-7, 1e-6]}),
    "error_map": ([1, 2], [1, 3], 0.5),
    "forecast": ([1, 2], [[1, 2, 3]], [2]),
    "gradient_check": ([1e-3, 1e-2], {NAME: [1e-6, 1e-4]}),
    "gradient_flow": ({NAME: [1, 2]},),
    "gradient_norms": ({NAME: {NAME: [1, 2]}},),
    "jacobian": ([[1, -1]],),
    "loss_curves": ({NAME: [2, 1]},),
    "memory_accesses": (traced("global", [0, 4]), NAME),
    "roofline": ({NAME: 2}, 10),
}


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("name", plot.__all__)
def test_each_returns_labelled_axes_and_keeps_names_as_text(name, ax):
    draw = getattr(plot, name)
    assert draw(*ARGUMENTS[name], ax=ax) is ax
    assert all([ax.get_title(), ax.get_xlabel(), ax.get_ylabel()])
    ax.figure.draw_without_rendering()

    own = draw(*ARGUMENTS[name])
    assert own.get_title() == ax.get_title()
    plt.close(own.figure)


def test_curves_differ_in_shape_and_leave_a_gap_at_zero(ax):
    plot.gradient_check([1, 10], {"a": [3, 0], "b": [5, 6]}, ax)
    a, b = ax.lines
    np.testing.assert_array_equal(a.get_xydata(), [[1, 3], [10, np.nan]])
    assert b.get_xydata().tolist() == [[1, 5], [10, 6]]
    assert a.get_marker() != b.get_marker()
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")


def test_a_jacobians_areas_are_its_entries_and_negative_ones_are_hollow(ax):
    plot.jacobian([[4, 0, -1], [0, 0, 0]], ax)
    large, small = ax.patches
    assert large.get_width() == pytest.approx(2 * small.get_width())
    assert small.get_center() == pytest.approx([2, 0])
    assert (large.get_facecolor()[3], small.get_facecolor()[3]) == (1, 0)


def test_an_error_map_crosses_what_is_over_and_lets_no_nan_pass(ax):
    got = [[1.0, 1.5, np.nan], [np.nan, np.inf, 4.0]]
    expected = [[1.0, 1.0, 0.0], [np.nan, np.inf, 1.0]]
    plot.error_map(got, expected, [0, 1, 2], ax)
    assert ax.collections[0].get_offsets().tolist() == [[2, 0], [2, 1]]
    assert ax.images[0].get_array().tolist() == [[1e-3, 0.5, 1e3], [1e-3, 1e-3, 1.5]]
    assert ax.get_title().startswith("2 of 6 ")


def test_a_forecast_pairs_its_quantiles_from_the_outside(ax):
    predicted = [[1, 2, 3, 4, 5], [0, 2, 4, 6, 8]]
    plot.forecast([7, 9], predicted, [3, 5], (0.1, 0.25, 0.5, 0.75, 0.9), ax)
    past, median, actual = (line.get_xydata().tolist() for line in ax.lines[:3])
    assert (past, median, actual) == ([[-2, 7], [-1, 9]], [[0, 3], [1, 4]], [[0, 3], [1, 5]])
    bands = [set(band.get_paths()[0].vertices[:, 1]) for band in ax.collections]
    assert bands == [{0, 1, 5, 8}, {2, 4, 6}]


def test_memory_is_shaded_by_its_first_thread_and_sectors_are_outlined(ax):
    plot.memory_accesses(traced("global", [0, 36], [4, 0]), NAME, width=6, ax=ax)
    assert ax.images[0].get_array().tolist() == [
        [0, 0, None, None, None, None],
        [None, None, None, 1, None, None],
    ]
    assert ax.collections[0].get_offsets().tolist() == [[0, 0], [3, 1]]
    assert [box.get_width() for box in ax.patches] == [6, 2, 4, 4]
    assert ax.get_title().endswith("sectors moved: 2")


@pytest.mark.parametrize(("stride", "words"), [(0, 1), (4, 1), (8, 2), (128, 32), (132, 1)])
def test_shared_memory_is_drawn_by_bank(stride, words, ax):
    plot.memory_accesses(traced("shared", stride * np.arange(32)), NAME, ax=ax)
    assert ax.get_title().endswith(f"most words in one bank: {words}")
    assert ax.get_xlabel() == "bank"


def test_a_roofline_rises_to_the_balance_and_then_is_flat(ax):
    plot.roofline({"low": 2, "high": 40}, 10, ax)
    assert [line.get_xydata().tolist() for line in ax.lines[1:]] == [[[2, 0.2]], [[40, 1]]]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("loss_curves", ([3, 2],), "got a list; expected a dict"),
        ("gradient_norms", ({"run": [1]},), "got a list; expected a dict"),
        ("gradient_flow", ({},), "nothing to draw"),
        ("gradient_check", ([1, 2], {"a": [1]}), "'a' has 1 values; expected 2"),
        ("jacobian", ([1, 2],), r"has shape \(2,\); expected 2-D"),
        ("jacobian", ([[np.nan]],), "holds NaN"),
        ("error_map", ([1, 2], [[1, 2]], 1), "must be equal"),
        ("forecast", ([1], [[1, 2]]), "has 2 columns"),
        ("forecast", ([1], [[1, 2, 3]], [1, 2]), "actual has shape"),
        ("memory_accesses", (Profile(), "x"), r"profile\(trace=True\)"),
        ("memory_accesses", (traced("global", [0]), "x"), "nothing reads 'x'; the trace has: "),
        ("memory_accesses", (traced("global", [0]),), "name an array; the trace has: reads "),
        ("memory_accesses", (KernelError("out of bounds"),), "not a race: out of bounds"),
        ("roofline", ({"a": 0}, 10), "expected positive"),
    ],
)
def test_mistakes_are_named(name, arguments, message, ax):
    with pytest.raises((TypeError, ValueError), match=f"{name}: .*{message}"):
        getattr(plot, name)(*arguments, ax=ax)
