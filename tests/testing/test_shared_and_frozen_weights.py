"""The checks on an embedding's padding row, and on tied weights."""

import numpy as np
import pytest

import refnet
from refnet.testing import check_gradients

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
