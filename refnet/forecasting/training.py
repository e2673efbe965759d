"""The model, its training loop, and its forecasts. The settings were chosen on October."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refnet import Adam, QuantileLoss, TemporalFusionTransformer, child_seed, clip_by_global_norm
from refnet.core import checks
from refnet.forecasting.data import CALENDAR, FUTURE_VARIABLES, PAST_VARIABLES, Windows
from refnet.forecasting.scores import QUANTILES

STEPS = 500  # longer runs fit the training months better, and October worse
WARM_UP = 20  # steps over which the learning rate rises, while Adam learns the gradients' sizes
MAX_NORM = 1.0


def new_model(width: int = 16, seed: int = 0) -> TemporalFusionTransformer:
    """There is one series, so there are no static variables to tell it from others."""
    return TemporalFusionTransformer(
        width,
        past_numeric=len(PAST_VARIABLES) - len(CALENDAR),
        past_categorical=CALENDAR.values(),
        future_numeric=len(FUTURE_VARIABLES) - len(CALENDAR),
        future_categorical=CALENDAR.values(),
        outputs=len(QUANTILES),
        seed=seed,
    )


def fit(
    model: TemporalFusionTransformer,
    training: Windows,
    steps: int = STEPS,
    *,
    batch_size: int = 16,
    lr: float = 0.01,
    seed: int = 0,
    after_step: Callable[[], Any] = lambda: None,
) -> list[float]:
    """Train `model` in place, on its own back end, and give each step's loss.

    The learning rate falls to 0 at the last step, so a short run is a finished one too.
    """
    checks.integer(fit, "steps", steps, least=0)
    checks.integer(fit, "batch_size", batch_size, least=1)
    rng = np.random.default_rng(checks.integer(fit, "seed", seed, least=0))
    criterion = QuantileLoss(QUANTILES).on(model.device, model.backend.kernels)
    optimizer = Adam(model, lr)

    losses = []
    for step in range(steps):
        batch = rng.integers(0, len(training.target), batch_size)
        inputs = _as_stored(model, *(x[batch] for x in training.inputs))
        predictions, model_cache = model.forward(*inputs, train=True, seed=child_seed(seed, step))
        loss, loss_cache = criterion.forward(predictions, training.target[batch])
        (dpredictions, _), _ = criterion.backward(1.0, loss_cache)
        _, grads = model.backward(dpredictions, model_cache)
        grads, _ = clip_by_global_norm(grads, MAX_NORM)
        optimizer.lr = lr * min((step + 1) / WARM_UP, 1 - step / steps)
        optimizer.step(grads)

        losses.append(float(loss))
        after_step()
    return losses


def predict(model: TemporalFusionTransformer, windows: Windows) -> np.ndarray:
    """(windows, 24, quantiles) in GW. The model may cross its quantiles, so they are sorted."""
    return np.sort(windows.in_gigawatts(model(*_as_stored(model, *windows.inputs))), axis=-1)


def _as_stored(model: TemporalFusionTransformer, *inputs: np.ndarray) -> list[np.ndarray]:
    return [x.astype(model.dtype) if x.dtype.kind not in "iu" else x for x in inputs]
