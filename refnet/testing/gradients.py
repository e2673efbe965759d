"""A backward pass against finite differences of the forward pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from refnet.cuda import executor
from refnet.layers.base import Layer
from refnet.testing.passes import (
    OUTPUT,
    both_passes,
    check_is_layer,
    input_gradient,
    on_host,
    param_gradient,
    random_gradient,
)
from refnet.testing.report import Comparison, Report, compare, failure
from refnet.testing.rounding import allowed_errors

STEP = 1e-6
RTOL = 1e-6


def check_gradients(
    layer: Layer, *inputs: Any, train: bool = True, seed: int = 0, max_elements: int = 1000
) -> Report:
    """Compare the gradients of sum(dy * y), for a random dy, with central differences.

    The check is made on a float64 copy: its backward pass on the layer's own back end, and the
    differences on the cpu. Of a tensor with more than `max_elements`, a fixed sample is checked.
    """
    check_is_layer("check_gradients", layer)
    if max_elements < 2:
        raise ValueError(f"check_gradients: max_elements is {max_elements}; expected 2 or more")
    options: dict[str, Any] = {"train": train, "seed": seed}
    subject = layer.astype(np.float64)
    cpu = subject.on("cpu")
    inputs = tuple(np.array(x, np.float64) for x in on_host(inputs))  # copies, to be moved about

    def evaluate() -> np.ndarray:
        return np.array(cpu(*inputs, **options))

    y = evaluate()
    if np.isnan(y).any() or (y.size and not np.isfinite(y).any()):
        raise ValueError(f"check_gradients: the output of {type(layer).__name__} is not finite")
    dy = np.where(np.isfinite(y), random_gradient(y), 0)  # -inf is how log-softmax shows a mask
    got = both_passes(subject, inputs, dy, **options)
    y_error = allowed_errors(cpu, inputs, dy, {OUTPUT: y}, **options)[OUTPUT]

    def judge(names: list[str], x: np.ndarray) -> Comparison:
        for name in names:
            if name not in got:
                return failure(name, "is missing")
            if got[name].shape != x.shape:
                return failure(name, f"has shape {got[name].shape}; expected {x.shape}")
        indices = _sample(x, max_elements)
        slopes, allowed = _differences(evaluate, x, indices, y, dy, y_error)
        gradient = sum(got[name].reshape(-1)[indices] for name in names)
        worst = compare(names[0], gradient, slopes, allowed)
        if worst.index is None:
            return worst
        return replace(
            worst, index=tuple(map(int, np.unravel_index(indices[worst.index], x.shape)))
        )

    tensors = [([input_gradient(i)], x) for i, x in enumerate(inputs) if input_gradient(i) in got]
    tensors += [
        (list(map(param_gradient, names)), cpu.params[names[0]]) for names in cpu._aliases()
    ]
    comparisons = [judge(names, x) for names, x in tensors]

    where = "cpu" if layer.device == "cpu" else f"cuda ({executor()})"
    title = f"{type(layer).__name__} in float64, backward on {where} against finite differences"
    return Report(title, tuple(comparisons or [failure("backward", "returned no gradient")]))


def _sample(x: np.ndarray, most: int) -> np.ndarray:
    """Flat indices of finite elements, always with the first and the last."""
    indices = np.flatnonzero(np.isfinite(x))
    if len(indices) <= most:
        return indices
    middle = np.random.default_rng(0).choice(indices[1:-1], most - 2, replace=False)
    return np.concatenate([indices[:1], np.sort(middle), indices[-1:]])


def _differences(
    evaluate: Callable[[], np.ndarray],
    x: np.ndarray,
    indices: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    y_error: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The slope along each of those elements of x, and how far from the true one it may be."""
    rounding = np.where(dy == 0, 0, np.abs(dy) * y_error)

    def one_sided(index: int, direction: int) -> tuple[float, float]:
        original = x.flat[index]
        x.flat[index] = original + direction * max(STEP, 1e-9 * abs(original))
        step, moved = x.flat[index] - original, evaluate()
        x.flat[index] = original
        changed = moved != y  # the other outputs add no rounding error, bar one too small to show
        slope = np.sum((moved[changed] - y[changed]) * dy[changed]) / step
        return slope, (rounding[changed].sum() + rounding.max(initial=0)) / abs(step)

    sides = np.array([[one_sided(index, +1), one_sided(index, -1)] for index in indices])
    (right, right_error), (left, left_error) = sides.reshape(-1, 2, 2).transpose(1, 2, 0)
    slopes = (right + left) / 2
    # What the inputs' own last digits are worth, for arithmetic that `y_error` did not see.
    granularity = np.abs(x.reshape(-1)[indices] * slopes).sum() * np.finfo(float).eps / STEP
    # At a kink, any gradient between the two one-sided slopes is right.
    kink = np.abs(right - left) / 2
    return slopes, RTOL * (np.abs(slopes) + kink) + kink + right_error + left_error + granularity
