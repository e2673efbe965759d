"""Choosing the next token from its logits."""

import numpy as np

from refnet.core import checks
from refnet.core.initializers import Seed, generator
from refnet.models.generation import GenerationConfig


def asks_for_sampling(temperature: float | None, top_k: int | None, seed: Seed) -> bool:
    return temperature != 0 and not (temperature is None and top_k is None and seed is None)


class Sampler:
    """Takes the likeliest token, unless a temperature above 0, `top_k` or a seed is given.

    Then it draws from softmax(logits / temperature), among the `top_k` likeliest. The checkpoint's
    `settings` stand in for what is not given, and may narrow the choice with top_p and min_p.
    """

    def __init__(
        self,
        owner: object,
        temperature: float | None,
        top_k: int | None,
        seed: Seed,
        settings: GenerationConfig,
    ) -> None:
        if temperature is None:
            temperature = settings.temperature if asks_for_sampling(None, top_k, seed) else 0.0
        self.temperature = checks.not_negative(owner, "temperature", temperature)
        self.top_k = (
            settings.top_k if top_k is None else checks.integer(owner, "top_k", top_k, least=1)
        )
        self.top_p, self.min_p = settings.top_p, settings.min_p
        self.rng = generator(owner, seed)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """logits: (batch, vocabulary). The result: (batch,)."""
        largest = logits.max(axis=1, keepdims=True)
        if np.isneginf(largest).any():
            raise FloatingPointError("generate: every logit is -inf, so no token may come next")
        if not np.isfinite(largest).all():
            causes = "the weights are not finite, or the dtype is too narrow for this model"
            raise FloatingPointError(f"generate: the logits hold NaN or infinity; {causes}")
        if self.temperature == 0:
            return logits.argmax(axis=1)

        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - largest) / self.temperature)
        if 0 < self.top_k < logits.shape[1]:
            least = np.partition(logits, -self.top_k, axis=1)[:, -self.top_k, None]
            weights[logits < least] = 0  # As in transformers, a tie for the last place stays in.
        if self.top_p < 1:
            # A token stays while the likelier ones together hold less than top_p of the weight.
            order = np.argsort(-weights, axis=1)
            totals = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
            rows, places = np.nonzero(totals[:, :-1] >= self.top_p * totals[:, -1:])
            weights[rows, order[rows, places + 1]] = 0
        weights[weights < self.min_p] = 0  # The likeliest token has the weight 1.
        # Inverse transform sampling: the first token whose running total passes a uniform draw.
        totals = weights.cumsum(axis=1)
        draws = self.rng.random((len(totals), 1)) * totals[:, -1:]
        return (totals > draws).argmax(axis=1)
