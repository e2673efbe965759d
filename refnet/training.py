"""Training a gated residual network on the digits: the job behind `refnet train`.

Weights, batches and dropout masks all follow from fixed seeds, so that two back ends do the same
arithmetic and differ only in their rounding.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refnet import Adam, GatedResidualNetwork, Linear, Sequential, SoftmaxCrossEntropy
from refnet.datasets import load_digits


@dataclass(frozen=True)
class Job:
    width: int
    batch_size: int
    steps: int
    lr: float
    test_images: int | None = None  # None for all
    dtype: str = "float32"


FULL_JOB = Job(width=32, batch_size=96, steps=50, lr=0.03)
SMALL_JOB = Job(width=8, batch_size=32, steps=10, lr=0.05, test_images=96)  # for the simulator


@dataclass(frozen=True)
class History:
    losses: list[float]  # one for each step
    gradient_norms: dict[str, list[float]]  # the same, by layer
    correct: int
    tested: int


def train(
    job: Job, device: str, after_step: Callable[[], Any] = lambda: None, kernels: str | None = None
) -> History:
    digits = load_digits()
    layers = Sequential(
        GatedResidualNetwork(64, job.width, job.width, dropout=0.1, affine=True, seed=0),
        Linear(job.width, 10, seed=1),
    )
    model = layers.astype(job.dtype).on(device, kernels)
    criterion = SoftmaxCrossEntropy().on(device, kernels)
    optimizer = Adam(model, lr=job.lr)

    losses: list[float] = []
    gradient_norms: dict[str, list[float]] = {}
    for step, batch in enumerate(_batches(len(digits.train_labels), job)):
        images = digits.train_images[batch].astype(job.dtype)
        logits, model_cache = model.forward(images, train=True, seed=step)
        loss, loss_cache = criterion.forward(logits, digits.train_labels[batch])
        (dlogits, _), _ = criterion.backward(1.0, loss_cache)
        _, grads = model.backward(dlogits, model_cache)
        optimizer.lr = job.lr * (1 - step / job.steps)
        optimizer.step(grads)

        losses.append(float(loss))
        for layer, norm in _norms_by_layer(grads).items():
            gradient_norms.setdefault(layer, []).append(norm)
        after_step()

    images, labels = digits.test_images[: job.test_images], digits.test_labels[: job.test_images]
    correct = np.count_nonzero(np.asarray(model(images.astype(job.dtype))).argmax(axis=1) == labels)
    return History(losses, gradient_norms, int(correct), len(labels))


def _batches(examples: int, job: Job) -> np.ndarray:
    """(steps, batch_size) indices, which go through the examples in a new order each epoch."""
    rng, needed = np.random.default_rng(0), job.steps * job.batch_size
    order = np.concatenate([rng.permutation(examples) for _ in range(0, needed, examples)])
    return order[:needed].reshape(job.steps, job.batch_size)


def _norms_by_layer(grads: Mapping[str, Any]) -> dict[str, float]:
    squares: dict[str, float] = {}
    for name, grad in grads.items():
        owner = name.rpartition(".")[0]
        layer = "classifier" if owner == "1" else owner.removeprefix("0.")
        wide = np.asarray(grad, np.float64)  # NumPy would add up bfloat16 in bfloat16
        squares[layer] = squares.get(layer, 0.0) + float(np.square(wide).sum())
    return {layer: total**0.5 for layer, total in squares.items()}
