"""Handwritten digits, from E. Alpaydin and C. Kaynak by way of the UCI repository (CC BY 4.0)."""

from importlib import resources
from typing import NamedTuple

import numpy as np


class Digits(NamedTuple):
    train_images: np.ndarray  # (1348, 64): 8 × 8 pixels from 0 to 1, in float32
    train_labels: np.ndarray
    test_images: np.ndarray  # (449, 64)
    test_labels: np.ndarray


def load_digits() -> Digits:
    """The 1,797 images, shuffled, with a fixed quarter of each digit held out."""
    with resources.as_file(resources.files(__package__) / "digits.csv.gz") as path:
        table = np.loadtxt(path, np.int64, delimiter=",")
    table = np.random.default_rng(0).permutation(table)
    images, labels = (table[:, :-1] / 16).astype(np.float32), table[:, -1]

    held_out = np.zeros(len(labels), bool)
    held_out[np.argsort(labels, kind="stable")[3::4]] = True
    return Digits(images[~held_out], labels[~held_out], images[held_out], labels[held_out])
