"""The checks on an embedding's padding row, and on tied weights."""

import numpy as np
import pytest

import refnet
from refnet.testing import check_gradients, check_implementation, check_parity

IDS = np.array([[1, 2, 2], [0, 2, 4]])
PADDING = 2


def with_a_tied_head(embedding):
    model = refnet.Sequential(embedding, refnet.Tanh(), refnet.Linear(3, 5, bias=False, seed=0))
    model.tie("0.weight", "2.weight")
    return model


def embedding_with(fault):
    """`fault` changes the right gradient in place."""

    class Faulty(refnet.Embedding):
        def backward(self, dy, cache):
            dinputs, grads = super().backward(dy, cache)
            fault(grads["weight"], dy)
            return dinputs, grads

    return Faulty(5, 3, PADDING, seed=0)


@pytest.mark.parametrize("max_elements", [2, 1000])
@pytest.mark.parametrize("model", [lambda layer: layer, with_a_tied_head], ids=["alone", "tied"])
def test_looking_up_the_padding_row_is_no_alarm(model, max_elements, device):
    layer = model(refnet.Embedding(5, 3, PADDING, seed=0)).on(device)
    check_gradients(layer, IDS, max_elements=max_elements).assert_ok()


def test_a_subclass_may_scale_a_padding_row_that_is_not_zero():
    class Scaled(refnet.Embedding):
        def forward(self, indices, **options):
            y, cache = super().forward(indices, **options)
            return 3 * y, cache

        def backward(self, dy, cache):
            return super().backward(3 * dy, cache)

    layer = Scaled(5, 3, padding_idx=-3)
    layer.load_params({"weight": np.arange(15.0).reshape(5, 3)})
    check_gradients(layer, IDS).assert_ok()


def train_the_padding_row(dweight, dy):
    dweight[PADDING] = dy[IDS == PADDING].sum(0)


def drop_another_row(dweight, dy):
    dweight[4] = 0


@pytest.mark.parametrize(
    ("fault", "row"), [(train_the_padding_row, PADDING), (drop_another_row, 4)]
)
@pytest.mark.parametrize("model", [lambda layer: layer, with_a_tied_head], ids=["alone", "tied"])
def test_a_fault_in_the_padding_row_or_beside_it_is_found(model, fault, row):
    (comparison,) = check_gradients(model(embedding_with(fault)), IDS).comparisons
    assert (comparison.verdict, comparison.index[0]) == ("FAILED", row)


def test_the_padding_row_must_keep_the_gradient_from_a_tied_head():
    class ClearsTheRow(refnet.Sequential):
        def backward(self, dy, cache):
            dinputs, grads = super().backward(dy, cache)
            for gradient in grads.values():
                gradient[PADDING] = 0
            return dinputs, grads

    model = ClearsTheRow(*with_a_tied_head(refnet.Embedding(5, 3, PADDING, seed=0)).layers)
    (comparison,) = check_gradients(model, IDS).comparisons
    assert (comparison.verdict, comparison.index[0]) == ("FAILED", PADDING)


class Twice(refnet.Sequential):
    """y = x @ w.T @ w.T"""

    def __init__(self):
        super().__init__(*(refnet.Linear(3, 3, bias=False, seed=0) for _ in range(2)))
        self.tie("0.weight", "1.weight")


class ForgetsOneUse(Twice):
    def backward(self, dy, cache):
        dinputs, _ = super().backward(dy, cache)
        gradient = dy.T @ self.layers[0](X)
        return dinputs, {"0.weight": 0 * gradient, "1.weight": gradient}


X = np.random.default_rng(0).normal(size=(4, 3))


@pytest.mark.parametrize(("layer", "verdict"), [(Twice, "ok"), (ForgetsOneUse, "FAILED")])
def test_a_tied_weights_gradient_is_that_of_all_its_uses(layer, verdict):
    verdicts = {c.name: c.verdict for c in check_gradients(layer(), X).comparisons}
    assert verdicts == {"d input 0": "ok", "d 1.weight": verdict}


def test_parity_judges_a_tied_weight_once():
    report = check_parity(Twice(), np.float32(X))
    names = [c.name for c in report.comparisons if "weight" in c.name]
    assert (report.verdict, names) == ("ok", ["d 1.weight on cpu", "d 1.weight on cuda"])


def test_the_zeros_under_a_tied_name_do_not_make_a_useless_tolerance_conclusive():
    """The output is near 1, and every element of the gradient is within the tolerance of 0."""
    model = refnet.Sequential(with_a_tied_head(refnet.Embedding(5, 3, seed=0)), refnet.Softmax())
    model.load_params({"0.0.weight": 7 * np.eye(5, 3)})
    assert check_parity(model, [0, 1], atol=0.1).verdict == "inconclusive"


@pytest.mark.parametrize(("first_use", "verdict"), [(1, "ok"), (0, "FAILED")])
def test_a_candidate_gets_a_tied_weight_once(first_use, verdict, monkeypatch):
    def backward(dy, x, w):
        dhidden = dy @ w
        return dhidden @ w, first_use * dhidden.T @ x + dy.T @ (x @ w.T)

    monkeypatch.setitem(refnet.LAYERS, "twice", Twice)
    report = check_implementation(
        "twice", lambda x, w: x @ w.T @ w.T, backward, sizes={"rows": 4, "width": 3}, skip="rank"
    )
    assert report.verdict == verdict
