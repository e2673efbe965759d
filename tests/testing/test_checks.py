"""The checks must fail on planted faults, and pass on hard inputs that have none."""

import numpy as np
import pytest

import refnet
from refnet.core.backends import backend_named
from refnet.cuda import executor, to_device
from refnet.testing import check_gradients, check_parity
from tests.helpers import f32, plant


def spoiled(cls, forward=None, backward=None, device="cuda"):
    """A subclass whose output or dx goes through a function on one back end."""

    class Spoiled(cls):
        def spoil(self, fault, array):
            if fault is None or self.device != device:
                return array
            return (to_device if device == "cuda" else np.asarray)(fault(np.array(array)))

        def forward(self, *inputs, **options):
            y, cache = super().forward(*inputs, **options)
            return self.spoil(forward, y), cache

        def backward(self, dy, cache):
            (dx, *others), grads = super().backward(dy, cache)
            return (self.spoil(backward, dx), *others), grads

    return Spoiled


def setting(index, value):
    def fault(array):
        array[index] = value
        return array

    return fault


def flush(array):
    return np.where(np.abs(array) < 1e-7, 0, array).astype(array.dtype)


def failures(report):
    return [(c.name, c.index) for c in report.comparisons if not c.ok]


X = f32([[0, -30, 1], [2, 3, -1]])


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.5])
def test_one_wrong_element_is_found_and_its_back_end_named(value, device, monkeypatch):
    backend = backend_named(device)
    wrong = setting(5, value)(np.tanh(X).reshape(-1))
    plant(monkeypatch, device, "tanh_forward", lambda x: backend.asarray(wrong, x.dtype))
    assert failures(check_parity(refnet.Tanh(), X)) == [(f"output on {device}", (1, 2))]


@pytest.mark.parametrize("cls", [refnet.Softmax, refnet.Sigmoid])
def test_zero_is_not_close_to_a_small_answer(cls):
    assert failures(check_parity(spoiled(cls, flush)(), X)) == [("output on cuda", (0, 1))]
    assert failures(check_parity(spoiled(cls, None, flush)(), X)) == [("d input 0 on cuda", (0, 1))]


def test_zero_is_not_close_to_a_small_loss():
    layer = spoiled(refnet.SoftmaxCrossEntropy, flush)()
    assert failures(check_parity(layer, f32([0, -20]), 0)) == [("output on cuda", ())]


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 0.02), ("float32", 2e-5), ("float64", 1e-13)]
)
def test_a_small_relative_error_is_found(dtype, error, rng):
    layer = spoiled(refnet.LayerNorm, lambda y: y * (1 + error))(50).astype(dtype)
    assert not check_parity(layer, rng.normal(size=(4, 50)).astype(dtype)).ok


def test_an_element_dropped_from_a_long_sum_is_found():
    layer = spoiled(refnet.Reduction, lambda y: y - 1)()
    assert not check_parity(layer, np.ones(50_257, np.float32)).ok


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (np.float64, "has dtype float64; expected float32"),
        (np.ravel, "has shape (6,); expected (2, 3)"),
    ],
)
def test_the_wrong_dtype_or_shape(fault, problem):
    report = check_parity(spoiled(refnet.Softmax, fault)(), X)
    assert not report.ok
    assert f"output on cuda {problem}" in str(report)


def test_a_stated_tolerance_replaces_the_computed_one():
    layer = spoiled(refnet.Softmax, lambda y: y * 1.001)()
    assert check_parity(layer, X, rtol=2e-3).ok
    assert not check_parity(layer, X, rtol=5e-4).ok


HARD = {
    "large mean": lambda rng: rng.normal(1e3, 1, (5, 40)),
    "tiny": lambda rng: rng.normal(0, 1e-4, (5, 40)),
    "wide range": lambda rng: rng.normal(0, 40, (5, 40)),
    "constant": lambda rng: np.full((5, 40), 0.1),
    "ties and zeros": lambda rng: rng.integers(-1, 2, (5, 40)),
}


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.exhaustive
def test_no_false_alarms(kind, dtype, rng):
    x = HARD[kind](rng).astype(dtype)
    for layer in (
        refnet.Softmax(),
        refnet.LogSoftmax(),
        refnet.LayerNorm(40),
        refnet.Reduction("mean"),
        refnet.Reduction("max", 1),
        refnet.Sequential(refnet.Linear(40, 8, seed=0), refnet.ReLU(), refnet.GLU(8, seed=0)),
    ):
        check_parity(layer.astype(dtype), x).assert_ok()
        check_gradients(layer.astype(dtype), x, max_elements=20).assert_ok()
    check_parity(refnet.SoftmaxCrossEntropy(), x, x.argmax(axis=1)).assert_ok()
    check_gradients(refnet.SoftmaxCrossEntropy(), x, x.argmax(axis=1)).assert_ok()


@pytest.mark.parametrize("fault", [lambda dx: dx * 1.001, np.zeros_like, setting((1, 2), np.nan)])
@pytest.mark.parametrize("coeff", [1, 1e-12])
def test_a_wrong_gradient_is_found_at_any_scale(fault, coeff, device):
    layer = spoiled(refnet.Reduction, None, fault, device)("sumsq", coeff=coeff).on(device)
    assert [name for name, _ in failures(check_gradients(layer, X))] == ["d input 0"]


def test_a_sample_reaches_the_last_element(rng):
    layer = spoiled(refnet.Tanh, None, setting((-1, -1), 0), "cpu")()
    report = check_gradients(layer, rng.normal(size=(30, 40)), max_elements=5)
    assert failures(report) == [("d input 0", (29, 39))]


def test_a_missing_or_wrong_parameter_gradient():
    class Careless(refnet.Linear):
        def backward(self, dy, cache):
            dinputs, grads = super().backward(dy, cache)
            return dinputs, {"weight": grads["weight"].T}

    report = check_gradients(Careless(3, 3, seed=0), X)
    assert [name for name, _ in failures(report)] == ["d weight", "d bias"]
    assert "d bias is missing" in str(report)


def test_masks_are_stepped_over_and_nan_is_refused():
    check_gradients(refnet.LogSoftmax(), [0, -np.inf, 1]).assert_ok()
    with pytest.raises(ValueError, match="output of Softmax is not finite"):
        check_gradients(refnet.Softmax(), [0, np.nan])


def test_a_report_cannot_pass_by_mistake():
    report = check_parity(spoiled(refnet.Softmax, flush)(), X)
    with pytest.raises(TypeError, match=r"use report\.ok"):
        assert report
    with pytest.raises(AssertionError, match=r"output on cuda +FAILED .* \[0, 1\]"):
        report.assert_ok()
    assert f"cuda ({executor()}, " in repr(report)


def test_a_users_names_stay_text():
    report = check_gradients(type("<b>\x1b[2J", (refnet.Tanh,), {})(), X)
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;" in report._repr_html_()


@pytest.mark.parametrize("width", [512, 1000, 4096])
@pytest.mark.exhaustive
def test_equal_terms_round_the_same_way_and_are_no_fault(width, dtype):
    layer = refnet.Linear(width, 2, weight_init=0.1).astype(dtype)
    check_parity(layer, np.ones((2, width), dtype)).assert_ok()


def test_rows_of_padding_curve_sharply_and_are_no_fault():
    check_gradients(refnet.GatedResidualNetwork(4, 4, 4, seed=0), np.zeros((1, 4))).assert_ok()
    check_gradients(refnet.LayerNorm(3, eps=1e-10), [[1, 1, 1]]).assert_ok()


def test_several_kinks_at_once_are_pointed_out():
    layer = refnet.Sequential(
        refnet.Linear(6, 5, seed=0), refnet.ReLU(), refnet.Linear(5, 3, seed=1)
    )
    assert "is at a kink" in str(check_gradients(layer, np.zeros((1, 6))))


def in_numpy(forward, backward, **params):
    """A layer as a student writes one."""

    class Handmade(refnet.Layer):
        def __init__(self):
            self.params = params

        def forward(self, x, *, train=False, seed=None):
            return forward(x, **self.params), x

        def backward(self, dy, x):
            return backward(dy, x)

    return Handmade()


def no_gradient(dy, x):
    return (0 * dy,), {}


def test_a_forward_pass_that_differences_cannot_see_never_passes():
    with pytest.raises(ValueError, match="is float32 for float64 inputs"):
        check_gradients(in_numpy(lambda x: np.float32(x) ** 2, no_gradient), X)
    with pytest.raises(ValueError, match="changes from call to call"):
        check_gradients(in_numpy(lambda x: x * np.random.default_rng().random(), no_gradient), X)
    for x in ([10.0, 12, 9], np.linspace(3, 30, 50)):
        assert not check_gradients(
            in_numpy(lambda x: np.float64(np.float32(x) ** 2), no_gradient), x
        ).ok


def test_indices_stay_integers():
    def backward(dy, index):
        return (None,), {"table": np.eye(3)[index].T @ dy}

    layer = in_numpy(lambda index, table: table[index], backward, table=np.eye(3))
    check_gradients(refnet.Sequential(layer, refnet.Tanh()), np.array([0, 2, 2])).assert_ok()


def test_what_was_not_checked_is_said():
    layer = in_numpy(
        lambda x, w: float(w * x.sum()), lambda dy, x: ((None,), {"w": dy * x.sum(), "v": 0}), w=2
    )
    assert failures(check_gradients(layer, X)) == [("d v", None), ("d input 0", None)]
    report = check_gradients(layer, X, targets=[0])
    assert failures(report) == [("d v", None)]
    assert "d input 0 is None, and was not checked" in str(report)
    assert "did any kernel run?" in str(check_parity(in_numpy(np.square, no_gradient), X))


def test_a_ufunc_with_out_and_where():
    def forward(x):
        return np.exp(x, out=x.copy(), where=x < 0)

    assert check_parity(in_numpy(forward, no_gradient), X).comparisons[0].allowed < 1e-5


@pytest.mark.parametrize("right", [True, False])
def test_several_outputs_and_an_absent_input(right):
    class Fork(refnet.Layer):
        def __init__(self):
            self.tanh, self.total = refnet.Tanh(), refnet.Reduction("sumsq")

        def forward(self, absent, x, *, train=False, seed=None):
            return tuple(zip(self.tanh.forward(x), self.total.forward(x), strict=True))

        def backward(self, dy, cache):
            (first,), _ = self.tanh.backward(dy[0], cache[0])
            (second,), _ = self.total.backward(dy[1], cache[1])
            return (None, self.backend.add(first, second) if right else first), {}

    names = [c.name for c in check_parity(Fork(), None, X).comparisons if c.ok]
    assert names[1::2] == ["output 0 on cuda", "output 1 on cuda", "d input 1 on cuda"]
    assert check_gradients(Fork(), None, X).ok == right


def test_a_state_that_is_none_is_left_out():
    check_gradients(refnet.LSTM(3, 2, seed=0), X[None], None, None).assert_ok()


@pytest.mark.parametrize("seed", range(5))
def test_a_sparse_gradient_that_is_all_zeros(seed):
    class Frozen(refnet.Embedding):
        def backward(self, dy, cache):
            return (None,), {"weight": np.zeros((5000, 16))}

    indices = np.random.default_rng(seed).integers(1, 4999, 3)
    ((name, (row, _)),) = failures(check_gradients(Frozen(5000, 16), indices, max_elements=2))
    assert (name, row in indices) == ("d weight", True)


def test_one_wrong_element_among_many_is_found(rng):
    x = rng.normal(size=(300, 200))
    check_gradients(refnet.Tanh(), x, max_elements=2).assert_ok()

    def one_percent_off(dx):
        dx[123, 45] *= 1.01
        return dx

    report = check_gradients(
        spoiled(refnet.Tanh, backward=one_percent_off, device="cpu")(), x, max_elements=2
    )
    assert failures(report) == [("d input 0", (123, 45))]


def test_a_loss_without_its_one_hot_term(rng):
    class WithoutOneHot(refnet.SoftmaxCrossEntropy):
        def backward(self, dy, cache):
            return (dy * refnet.Softmax()(cache.logits) / 2, None), {}

    logits, labels = rng.normal(size=(2, 30_000)), np.array([7, 20_000])
    check_gradients(refnet.SoftmaxCrossEntropy(), logits, labels, max_elements=2).assert_ok()
    ((_, index),) = failures(check_gradients(WithoutOneHot(), logits, labels, max_elements=2))
    assert index in [(0, 7), (1, 20_000)]


def test_many_kinks_fail_no_direction(rng):
    x = rng.choice([0, 1e-7, -1e-7, 1, -1], (100, 100))
    check_gradients(refnet.ReLU(), x, max_elements=20).assert_ok()


def test_the_float_target_of_a_loss_needs_no_gradient(rng):
    x = rng.normal(size=(2, 3))
    check_gradients(refnet.Sequential(refnet.SoftmaxCrossEntropy()), x, x).assert_ok()
