"""`Op` as a user meets it: right and wrong kernels, user errors, and the command line."""

import json
import math
from dataclasses import dataclass, replace
from functools import cache, wraps

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

from benchmarks.implementations.correct import F
from refnet.testing import Op, assert_matches, check_gradients, check_implementation, list_cases
from tests.helpers import command, f32
from tests.testing.attention import truncated

DTYPES = ["float16", "bfloat16", "float32", "float64"]


def check(op, *functions, **keywords):
    keywords = {"max_width": 40, "skip": "sizes"} | keywords
    return check_implementation(op, *functions, **keywords)


def kernel(function):
    """Computes in float32, or in float64 for float64, and stores as the first float is stored."""

    def run(*arguments):
        leaves = [x for a in arguments for x in (a if isinstance(a, tuple) else (a,))]
        dtype = next(x.dtype for x in leaves if x.dtype.kind not in "biu")

        def cast(x, to):
            if isinstance(x, tuple):
                return tuple(cast(part, to) for part in x)
            return x if x is None or x.dtype.kind in "biu" else x.astype(to)

        return cast(function(*cast(arguments, np.promote_types(dtype, F))), dtype)

    return run


SWIGLU = Op(lambda a, b: a / (1 + np.exp(-a)) * b, shapes="rows n, rows n")


def swiglu(a, b):
    return a * special.expit(a) * b


def swiglu_backward(dy, a, b):
    s = special.expit(a)
    return dy * b * s * (1 + a * (1 - s)), dy * a * s


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.exhaustive(dtype=["bfloat16", "float32"])
def test_swiglu(dtype):
    report = check(SWIGLU, kernel(swiglu), kernel(swiglu_backward), dtype=dtype)
    assert report.title.endswith("forward and backward")
    report.assert_ok()
    check(SWIGLU, kernel(lambda a, b: a / (1 + np.exp(-a)) * b), dtype=dtype).assert_ok()


@pytest.mark.parametrize(
    ("forward", "backward", "hint"),
    [
        (lambda a, b: a * np.exp(a) / (1 + np.exp(a)) * b, None, "does exp overflow"),
        (lambda a, b: swiglu(b, a), None, "elements are wrong"),
        (swiglu, lambda *x: swiglu_backward(*x)[::-1], "The forward pass is right"),
        (swiglu, lambda dy, *x: swiglu_backward(1, *x), "is dy left out?"),
    ],
)
def test_a_wrong_swiglu(forward, backward, hint):
    report = check(SWIGLU, kernel(forward), backward and kernel(backward), dtype="bfloat16")
    assert hint in " ".join(report.hints)


def test_the_sweep_reaches_rows_and_width_together():
    def forward(a, b):
        y = swiglu(a, b)
        y[32 if a.shape[1] > 1024 else len(y) :] = 0
        return y

    report = check_implementation(SWIGLU, forward)
    assert report.hints[0].startswith("It fails only when rows > 32 and n > ")
    for name in ("rows", "n"):
        assert max(outcome.case.sizes[name] for outcome in report.outcomes) > 2**16


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_result_is_rounded_to_the_storage_type_and_may_be_wider(dtype):
    op = Op(lambda x: 3.1 * x, "rows n")
    check(op, kernel(lambda x: F(3.1) * x), dtype=dtype).assert_ok()
    check(op, lambda x: F(3.1) * F(x), dtype=dtype).assert_ok()
    assert not check(op, lambda x: F(3.1003) * F(x), dtype=dtype).ok
    report = check(op, lambda x: truncated(F(3.1) * F(x), x.dtype), dtype=dtype, max_width=None)
    assert "is truncated" in str(report)


def add_and_norm(x, residual, weight):
    h = x + residual
    return h / np.sqrt(np.mean(h * h, -1, keepdims=True) + 1e-6) * weight, h


def add_and_norm_backward(dy, x, residual, weight):
    (dnormed, dh), h = dy, x + residual
    rstd = 1 / np.sqrt(np.mean(h * h, -1, keepdims=True) + 1e-6)
    g, normal = dnormed * weight, h * rstd
    dx = dh + rstd * (g - normal * np.mean(g * normal, -1, keepdims=True))
    return dx, dx, (dnormed * normal).sum(0)


@pytest.mark.parametrize("backward", [None, add_and_norm_backward])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.exhaustive
def test_several_outputs(backward, dtype):
    op = Op(add_and_norm, "rows n, rows n, n", backward)
    check(op, kernel(add_and_norm), kernel(add_and_norm_backward), dtype=dtype).assert_ok()

    def without_dh(dy, *inputs):
        return add_and_norm_backward((dy[0], 0), *inputs)

    assert not check(op, kernel(add_and_norm), kernel(without_dh), dtype=dtype).ok


def angles(time, features):
    return np.outer(np.arange(time), 10_000.0 ** (-np.arange(0, features, 2) / features))


def rotary(x):
    theta, y = angles(*x.shape), np.empty(x.shape)
    y[:, ::2] = x[:, ::2] * np.cos(theta) - x[:, 1::2] * np.sin(theta)
    y[:, 1::2] = x[:, ::2] * np.sin(theta) + x[:, 1::2] * np.cos(theta)
    return y


def rotary_kernel(base=10_000, angle_type=F):
    def forward(x):
        exponents = np.arange(0, x.shape[1], 2, dtype=F) / F(x.shape[1])
        theta = np.arange(len(x), dtype=F)[:, None] * np.exp(F(-math.log(base)) * exponents)
        turned = (x[:, ::2] + 1j * x[:, 1::2]) * np.exp(1j * F(theta.astype(angle_type)))
        return np.stack([turned.real, turned.imag], -1).reshape(x.shape)

    return kernel(forward)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_constants_carry_their_rounding_errors(dtype):
    op = Op(rotary, "time 2*half")
    cases = list_cases(op, dtype, sizes={"time": [5, 4097], "half": [1, 4]})
    check_implementation(op, rotary_kernel(), cases=cases).assert_ok()
    for wrong in (rotary_kernel(base=10_010), rotary_kernel(angle_type=np.float16)):
        assert not check_implementation(op, wrong, cases=cases).ok


def test_the_users_function_and_its_cache_are_left_alone():
    table = cache(lambda n: np.arange(n) / 3)
    op = Op(lambda x: x * table(len(x)) + np.arange(len(x)), "n")
    check(op, lambda x: x * F(table(len(x))) + np.arange(len(x), dtype=F)).assert_ok()
    assert type(table(3)) is type(angles(2, 2)) is np.ndarray


def test_domains():
    shapes = "rows n: positive, rows n: -1 to 2, rows: index below n, n: bool, (): constant"
    op = Op(lambda p, r, i, mask, c: np.log(p[np.arange(len(i)), i]) + r @ mask * c, shapes)
    cases = list_cases(op, "float16", max_width=40, skip="many-rows")
    for p, r, i, mask, c in (case.inputs for case in cases):
        assert (p.min() > 0, r.min() >= -1, r.max() <= 2, c.shape) == (True, True, True, ())
        assert (i.dtype, mask.dtype, i.max()) == (np.int64, bool, p.shape[1] - 1)
    _, cache = op.forward(*cases[0].inputs)
    gradients, _ = op.backward(cases[0].dy, cache)
    assert [g is None for g in gradients] == [False, False, True, True, True]


def test_sizes_with_a_rule():
    op = Op(np.add, "heads 8*n, heads 8*n", sizes={"heads": [2, 3]})
    shapes = {case.inputs[0].shape for case in list_cases(op, max_width=300)}
    assert {heads for heads, _ in shapes} == {2, 3}
    assert {n % 8 for _, n in shapes} == {0}
    rule = {"kv": lambda kv, heads: heads % kv == 0}
    op = Op(lambda q, k: q + np.repeat(k, len(q) // len(k)), "heads, kv")
    pairs = {tuple(map(len, case.inputs)) for case in list_cases(op, sizes=rule, max_width=70)}
    assert all(heads % kv == 0 for heads, kv in pairs)
    assert {min(heads // kv, 2) for heads, kv in pairs if kv > 1} == {1, 2}


def test_an_integer_output_must_be_exact():
    op = Op(lambda x: (x.max(-1), x.argmax(-1)), "rows n")

    def backward(dy, x):
        return (dy[0][:, None] * (np.arange(x.shape[1]) == x.argmax(-1)[:, None]),)

    check(op, lambda x: (x.max(-1), np.int32(x.argmax(-1))), backward).assert_ok()
    assert not check(op, lambda x: (x.max(-1), x.argmin(-1))).ok
    assert "expected integers" in str(check(op, lambda x: (x.max(-1), F(x.argmax(-1)))))


def test_a_quantised_value_may_round_either_way_only_near_a_step():
    op = Op(lambda x: (np.round(x / 0.1) + 10).astype(np.int8).reshape(1, -1), "n")
    x = f32([0.25, 0.31])
    for steps in ([12, 13], [13, 13]):
        assert_matches(op, (x,), np.int8([steps]))
    for steps in ([14, 13], [12, 14], [12, 12]):
        with pytest.raises(AssertionError, match="FAILED"):
            assert_matches(op, (x,), np.int8([steps]))
    restored = Op(lambda x: np.round(x / 0.1).astype(np.int8) * 0.1, "n")
    assert_matches(restored, (x,), f32([0.3, 0.3]))
    with pytest.raises(AssertionError, match="FAILED"):
        assert_matches(restored, (x,), f32([0.3, 0.4]))


@dataclass(frozen=True)
class Doubler:
    factor: float = 2

    def buffer(self, x):
        return np.zeros(x.shape)

    def __call__(self, x):
        y = self.buffer(x)
        y[:] = self.factor * x
        return y


def decorated(function):
    return wraps(function)(lambda x: function(x))


@pytest.mark.parametrize(
    "reference",
    [
        Doubler(),
        Doubler().__call__,
        decorated(lambda x: 2 * np.asarray(x)),
        lambda x: np.array([[2 * element for element in row] for row in x]),
    ],
)
def test_a_reference_need_not_be_a_plain_function(reference):
    assert_matches(Op(reference, "rows n"), (f32([[1, 3]]),), f32([[2, 6]]))


@pytest.mark.parametrize(
    "reference",
    [special.rel_entr, lambda p, q: special.entr(p) * q, lambda p, q: p.mean(where=p < 3) * q],
)
def test_entropies_and_masked_means_have_gradients(reference):
    p, q = np.array([0.5, 2, 4]), np.array([3, 1, 0.25])
    check_gradients(Op(reference, "n: positive, n: positive"), p, q).assert_ok()


@pytest.mark.parametrize(("slope", "ok"), [(0, True), (0.5, True), (1, True), (9, False)])
def test_any_slope_between_the_two_at_a_kink(slope, ok):
    op = Op(lambda x: np.where(x > 0, x, 0), "n")
    report = check(op, lambda x: np.maximum(x, 0), lambda dy, x: dy * np.heaviside(x, F(slope)))
    assert report.ok == ok


def test_a_tie_in_the_forward_pass_is_no_excuse():
    op = Op(lambda x: np.where(x >= x.max(), x, 0), "n")
    assert not check(op, lambda x: np.where(x > x.max(), x, 0), lambda dy, x: 0 * dy).ok


def test_where_the_formula_is_undefined_anything_goes():
    op = Op(lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), "rows n")
    assert_matches(op, (f32([[0, 0], [3, 4]]),), f32([[7, 0], [0.6, 0.8]]))
    with pytest.raises(AssertionError, match="FAILED"):
        assert_matches(op, (np.array([[3, 4]], bfloat16),), np.array([[0.6, 0.82]], bfloat16))


def test_a_gradient_that_is_undefined_throughout_is_inconclusive():
    def distances(x):  # the root has no slope on the diagonal
        return np.sqrt(np.square(x[:, None] - x))

    assert check(Op(distances, "n"), distances, lambda dy, x: 0 * x).verdict == "inconclusive"


def test_a_given_backward_pass_can_be_checked_itself(rng):
    x = rng.normal(size=5)
    check_gradients(Op(np.sin, "n", lambda dy, x: dy * np.cos(x)), x).assert_ok()
    assert not check_gradients(Op(np.sin, "n", lambda dy, x: dy * np.sin(x)), x).ok


def test_the_code_to_paste_gives_the_smallest_failing_case():
    def forward(a, b):
        return swiglu(a, b) * (a.shape[1] < 30)

    report = check(SWIGLU, forward, sizes={"rows": 5})
    exec(str(report).split("\n\n", 1)[1], names := {"report": report})
    assert names["case"].sizes["n"] == 33


def writes_into_a_view(x):
    y = x.copy()
    y[0][...] = 0
    return y


@pytest.mark.parametrize(
    ("reference", "shapes", "message"),
    [
        (np.sin, "rows n,", "an input has no axes"),
        (np.sin, "rows n-1", "'n-1' is no axis"),
        (np.sin, "n ...", r"'\.\.\.' is no axis"),
        (np.sin, "rows 0", "'0' is no axis"),
        (np.sin, "n: big", "'big' follows a colon"),
        (np.sin, ["n"], "expected a string"),
        ("softmax", "n", "reference is 'softmax'; expected a function"),
        (lambda a, b: a, "rows n", "the reference gets 1 argument, but: missing .* 'b'"),
        (lambda a, b: a + b, "rows n, n rows", r"raised ValueError: operands .* shapes \(5, 7\), "),
        (lambda x: x.reshape(-1, 2), "n", "raised ValueError: cannot reshape.* as in 2\\*half"),
        (lambda x: x[100], "n", r"raised IndexError.*line \d+: \(lambda x: x\[100\]"),
        (lambda x: None, "n", "returned NoneType"),
        (np.log, "n", 'holds NaN for random inputs.*"rows n: positive"'),
        (lambda x, mask: np.where(mask, np.log(x), 0), "n, n: bool", "holds NaN for random inputs"),
        (lambda x: np.fft.fft(x).real, "n", r"through np\.fft\.fft .*rtol= and atol="),
        (lambda x: np.linalg.solve(np.eye(len(x)), x), "n", r"through np\.linalg\.solve"),
        (lambda x: x * math.exp(x[0] / 1e5), "n", "through a conversion to a plain array or num"),
        (lambda x: special.logsumexp(x, b=2), "n", "logsumexp"),
        (lambda x: special.gamma(np.tanh(x) + 2), "n", "derivative of gamma. Give the Op a backw"),
        (lambda x: np.vectorize(math.erf)(x), "n", r"through numpy\.lib\.vectorize \("),
        (writes_into_a_view, "rows n", "write into a view"),
    ],
)
def test_a_user_error_raises_and_gets_no_verdict(reference, shapes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(Op(reference, shapes), lambda *x: x[0], lambda dy, *x: x)


def test_other_user_errors():
    with pytest.raises(ValueError, match=r"shapes \(2,\), \(3,\); expected 'n, n'"):
        assert_matches(Op(np.add, "n, n"), (f32([1, 2]), f32([1, 2, 3])), f32([1, 2]))
    with pytest.raises(ValueError, match="backward gave gradients of the shapes"):
        check(Op(np.sin, "n", lambda dy, x: dy[1:]), np.sin, lambda dy, x: dy)
    with pytest.raises(ValueError, match="sin has no size 'm'"):
        Op(np.sin, "n", sizes={"m": 2})
    with pytest.raises(TypeError, match="an Op has no options"):
        check(SWIGLU, swiglu, options={"eps": 1})


def test_a_formula_that_cannot_be_followed_takes_a_stated_tolerance():
    op = Op(lambda x: np.fft.fft(x).real, "n: -1 to 1")
    check(op, lambda x: np.fft.fft(x).real, atol=1e-4).assert_ok()
    assert not check(op, lambda x: np.fft.fft(x).imag, atol=1e-4).ok


FILE = """
import numpy as np
from refnet.testing import Op
op = Op(lambda x, i: (2 * x.sum(-1) * i, x.argmax(-1)), "rows n, rows: index below 4")
def right(x, i): return 2 * np.float32(x).sum(-1) * np.float32(i), x.argmax(-1)
def wrong(x, i): return right(x[:, :16], i)
"""


def test_from_a_shell_and_through_files(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    flags = ["--size=rows=2", "--size=n=3,33", "--dtype=float16"]
    statuses = [command("check", "mine.py:op", f"mine.py:{f}", *flags) for f in ("right", "wrong")]
    assert [done.exit_code for done in statuses] == [0, 1]
    assert command("export", "mine.py:op", "cases", *flags).exit_code == 0

    exec(FILE, names := {})
    (tmp_path / "mine.py").unlink()
    for function, status in (("right", 0), ("wrong", 1)):
        for case in json.loads((tmp_path / "cases" / "manifest.json").read_text())["cases"]:
            folder = tmp_path / "cases" / case["name"]
            x, i, dy = (np.load(folder / f["file"]) for f in case["inputs"] + case["dy"])
            dx = np.broadcast_to((2 * F(dy) * F(i))[:, None], x.shape)
            for result, array in zip(case["results"], (*names[function](x, i), dx), strict=True):
                np.save(folder / result["stem"], array)
        done = command("verify", "cases")
        assert done.exit_code == status, done.output


@pytest.mark.parametrize("hides", [True, False])
def test_a_random_mask_may_hide_a_whole_row(hides):
    def masked_softmax(x, mask):
        return special.softmax(np.where(mask == hides, -np.inf, x), axis=-1)

    def with_zeros_for_an_empty_row(x, mask):
        return np.nan_to_num(masked_softmax(x, mask))

    def backward(dy, x, mask):
        p = with_zeros_for_an_empty_row(x, mask)
        return p * (dy - (p * dy).sum(-1, keepdims=True)), None

    op = Op(masked_softmax, "rows n, rows n: bool")
    check(op, masked_softmax, skip=()).assert_ok()
    check(op, with_zeros_for_an_empty_row, backward, skip=()).assert_ok()
    assert not check(op, lambda x, mask: masked_softmax(x, ~mask)).ok
    with pytest.raises(ValueError, match="holds NaN for random inputs"):
        check(Op(lambda x, mask: np.log(x) * mask, "n, n: bool"), masked_softmax)


def test_an_empty_row_does_not_narrow_the_tolerances_of_the_others():
    """In the first row dy[0] - sum(p dy) cancels, so float32 gives 0 where -4e-18 is exact."""
    op = Op(lambda x, mask: special.softmax(np.where(mask, x, -np.inf), -1), "rows n, rows n: bool")
    inputs = f32([[0, -40], [0, 0]]), np.array([[True, True], [False, False]])
    case = replace(list_cases(op, max_width=2)[0], inputs=inputs, dy=f32([[1, 2], [1, 2]]))

    def backward(dy, x, mask):
        return f32([[0, np.exp(-40)], [0, 0]]), None

    def forward(x, mask):
        return f32([[1, np.exp(-40)], [0, 0]])

    check_implementation(op, forward, backward, cases=[case]).assert_ok()
