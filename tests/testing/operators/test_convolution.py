"""A direct convolution, as a simple kernel computes it, and the mistakes that people make in it."""

import numpy as np
import pytest

from benchmarks.implementations.correct import F
from refnet.testing import check_implementation, list_cases
from tests.testing.shared import check

PADDED = (("padding", 1),)
EVERYTHING = (("stride", (2, 3)), ("padding", (1, 2)), ("dilation", (2, 1)), ("groups", 2))


def direct(fault="", stride=1, padding=0, dilation=1, groups=1):
    """Forward and backward, one tap of one channel at a time, from x as flat memory."""
    stride, padding, dilation = (np.broadcast_to(n, 2) for n in (stride, padding, dilation))

    def places(x, weight):
        room = x.shape[2:] + 2 * padding - dilation * np.subtract(weight.shape[2:], 1) - 1
        return room // stride + 1

    def terms(x, weight):
        """The index of each filter's tap, where in x it falls, and whether that is in the image."""
        (batch, channels, height, width), (filters, per_group, *kernel) = x.shape, weight.shape
        image, out, p, q = np.ix_(*map(range, (batch, filters, *places(x, weight))))
        group = out // (filters // groups)
        image = image % 2**16 if fault == "16-bit image" else image
        for c, i, j in np.ndindex(per_group, *kernel):
            if fault == "whole tiles" and per_group > 32 and c >= per_group // 32 * 32:
                continue
            channel = c * groups + group if fault == "groups in turn" else group * per_group + c
            down, across = (kernel[0] - 1 - i, kernel[1] - 1 - j) if fault == "flip" else (i, j)
            row = p * stride[0] - padding[0] + down * (1 if fault == "dilation" else dilation[0])
            col = q * stride[1] - padding[0 if fault == "one padding" else 1] + across * dilation[1]
            if fault == "clamp":
                row, col = np.clip(row, 0, height - 1), np.clip(col, 0, width - 1)
            inside = (row >= 0) & (row < height) & (col >= 0) & ((col < width) | (fault == "edge"))
            line = height if fault == "square" else width
            at = ((image * channels + channel) * height * width + row * line + col) % x.size
            yield np.s_[:, c, i, j], at, inside

    def read(x, at, inside):
        values = F(x).ravel()[at]
        return values * inside if fault == "times 0" else np.where(inside, values, 0)

    def forward(x, weight, bias):
        y = np.zeros((len(x), len(weight), *places(x, weight)), F)
        for tap, at, inside in terms(x, weight):
            term = read(x, at, inside) * F(weight[tap])[:, None, None]
            y += term.astype(x.dtype) if fault == "narrow products" else term
            y = F(y.astype(x.dtype)) if fault == "narrow sum" else y
        return (y + F(bias)[:, None, None] * (fault != "bias")).astype(x.dtype)

    def in_order(terms):
        return F(terms).swapaxes(0, 1).reshape(terms.shape[1], -1).cumsum(axis=1)[:, -1]

    def backward(dy, x, weight, bias):
        dx, dweight = np.zeros(x.size, F), np.zeros(weight.shape, F)
        for tap, at, inside in terms(x, weight):
            images = np.s_[-1:] if fault == "last image" else np.s_[:]
            dweight[tap] = in_order((F(dy) * read(x, at, inside))[images])
            if fault == "overwrite":
                dx[at] = F(dy) * F(weight[tap])[:, None, None] * inside
            else:
                np.add.at(dx, at, F(dy) * F(weight[tap])[:, None, None] * inside)
        return tuple(part.astype(x.dtype) for part in (dx.reshape(x.shape), dweight, in_order(dy)))

    return forward, backward


@pytest.mark.parametrize(("dtype", "options"), [("float16", PADDED), ("float32", EVERYTHING)])
@pytest.mark.thorough
def test_sums_in_order_are_no_fault(dtype, options):
    functions = direct(**dict(options))
    check("conv2d", functions, dtype, options, lambda case: case.kind != "sizes").assert_ok()


@pytest.mark.parametrize(
    ("fault", "hint"),
    [
        ("flip", "a flipped kernel"),
        ("clamp", "padding that repeats the edge"),
        ("groups in turn", "groups that take turns"),
        ("bias", "no bias"),
        ("last image", "the last image alone"),
        ("overwrite", "what fails is d input 0"),
        *((fault, "") for fault in ("edge", "square", "dilation", "one padding")),
    ],
)
@pytest.mark.thorough(fault=["flip", "edge"])
def test_a_mistake_in_the_indices(fault, hint):
    def where(case):
        return case.kind == "random" and case.size < 1200

    report = check("conv2d", direct(fault, **dict(EVERYTHING)), "float32", EVERYTHING, where)
    assert report.verdict == "FAILED"
    assert hint in " ".join(report.hints)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("times 0", "nan"),
        ("whole tiles", "integers"),
        ("16-bit image", "many-rows"),
        ("narrow sum", "long-sum"),
        ("narrow products", "large-sum"),
        ("narrow products", "tiny"),
    ],
)
@pytest.mark.thorough
def test_a_mistake_that_needs_a_hard_case(fault, kind):
    forward = direct(fault, **dict(PADDED))[:1]
    assert check("conv2d", forward, "float16", PADDED, lambda case: case.kind == kind).failures


@pytest.mark.parametrize(
    "options",
    [
        {"in_channels": 6, "out_channels": 6, "groups": 6, "kernel_size": 4, "padding": "same"},
        {"kernel_size": (7, 2), "dilation": 3, "stride": 2, "groups": 3, "bias": False},
    ],
    ids=["depthwise", "a wide span"],
)
@pytest.mark.thorough
def test_the_sweep_fits_the_options(options):
    cases = list_cases("conv2d", options=options, sizes={"batch": 3}, max_width=65)
    assert all(case.options.items() >= options.items() for case in cases)
    assert {case.inputs[0].shape[0] for case in cases} == {3}
    assert {31, 32, 33, 65} <= {case.sizes["width"] for case in cases}


def test_an_impossible_option_is_named():
    with pytest.raises(ValueError, match="groups is 2; expected a divisor of in_channels, 3"):
        check_implementation("conv2d", direct()[0], options={"in_channels": 3, "groups": 2})
