import numpy as np
import pytest

import refnet
from refnet import Dropout
from refnet.cpu.dropout import philox
from tests.helpers import assert_close, run

# The known answers that come with Random123, Philox's own library: counter, key, words.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN_ANSWERS)
def test_philox(counter, key, words):
    assert philox(counter, key) == words


@pytest.mark.parametrize(("index", "word"), list(enumerate(KNOWN_ANSWERS[0][2])))
def test_an_element_is_kept_if_its_word_reaches_the_threshold(index, word, device):
    for threshold, kept in ((word, True), (word + 1, False)):
        y = Dropout(threshold / 2**32).on(device)(np.ones(4), train=True, seed=0)
        assert bool(np.asarray(y)[index]) is kept


def test_the_mask_follows_the_documented_layout_in_every_dtype(device, dtype):
    seed = 0xFEDCBA98_76543210
    words = [philox((i // 4, 0, 0, 0), (0x76543210, 0xFEDCBA98))[i % 4] for i in range(77)]
    expected = np.where(np.reshape(words, (7, 11)) >= 2**31, 2, 0)
    y, (dx,), _ = run(Dropout().on(device), np.ones((7, 11), dtype), train=True, seed=seed)
    assert_close(y, expected)
    assert_close(dx, expected)


def test_a_long_mask_keeps_counting(device):
    expected = [word >= 2**31 for word in philox((9999, 0, 0, 0), (5, 0))]
    y = Dropout().on(device)(np.ones(40_000, np.float32), train=True, seed=5)
    assert (np.asarray(y)[-4:] > 0).tolist() == expected


def test_rate_scale_and_fresh_masks(device):
    layer, x = Dropout(0.2).on(device), np.ones(20_000, np.float32)
    y, (dx,), _ = run(layer, x, train=True)
    assert set(y.tolist()) == {0, 1.25}
    np.testing.assert_array_equal(dx, y)
    assert not np.array_equal(y, layer(x, train=True))
    assert abs(np.mean(np.asarray(layer(x, train=True, seed=1)) == 0) - 0.2) < 0.01


def test_it_is_the_identity_outside_training(device):
    y, (dx,), _ = run(Dropout().on(device), [1, 2, 3], dy=[4, 5, 6], seed=0)
    assert (y.tolist(), dx.tolist()) == ([1, 2, 3], [4, 5, 6])


def test_each_child_draws_from_its_own_stream():
    x, seeds = np.ones(1000), [refnet.child_seed(3, position) for position in range(2)]
    low, high, _, _ = philox((1, 0, 0, 1), (3, 0))
    assert seeds[1] == low + high * 2**32 != seeds[0]
    first, second = (Dropout()(x, train=True, seed=seed) for seed in seeds)
    assert_close(refnet.Sequential(Dropout(), Dropout())(x, train=True, seed=3), first * second)
