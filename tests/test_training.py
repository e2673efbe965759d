from dataclasses import replace

import matplotlib.figure
import numpy as np

from refnet import plot, training
from refnet.datasets import load_digits
from tests.helpers import assert_close


def test_a_quarter_of_each_digit_is_held_out():
    digits = load_digits()
    train, test = np.bincount(digits.train_labels), np.bincount(digits.test_labels)
    assert (train + test).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert np.abs(test - (train + test) / 4).max() < 1
    images = np.r_[digits.train_images, digits.test_images]
    assert len(np.unique(images, axis=0)) == 1797
    assert (images.min(), images.max(), images.dtype) == (0, 1, np.float32)


def test_both_back_ends_take_the_same_steps(kernels):
    job = replace(training.FULL_JOB, steps=5)
    cpu, cuda = training.train(job, "cpu"), training.train(job, "cuda", kernels=kernels)
    assert_close(cuda.losses, cpu.losses)
    assert cpu.losses[-1] < cpu.losses[0]
    for layer, norms in cpu.gradient_norms.items():
        assert_close(cuda.gradient_norms[layer], norms, rtol=1e-4)


def test_plots_draw_the_figures_they_are_given():
    figure = matplotlib.figure.Figure()
    left, right = figure.subplots(1, 2)
    assert plot.loss_curves({"a": [3, 2], r"$\oops$": [3, 1]}, left) is left
    assert plot.gradient_norms({"a": {"fc": [1, 3, 5, 9]}}, right, points=2) is right
    figure.draw_without_rendering()
    assert [list(line.get_ydata()) for line in left.lines] == [[3, 2], [3, 1]]
    assert right.lines[0].get_xydata().tolist() == [[0.5, 2], [2.5, 7]]
