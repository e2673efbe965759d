from typing import NamedTuple

import numpy as np

from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested
from refnet.layers.checks import Shape
from refnet.layers.gate_add_norm import GateAddNorm, GateAddNormCache
from refnet.layers.lstm import LSTM, LSTMCache


class RecurrenceCache(NamedTuple):
    encoder: LSTMCache
    decoder: LSTMCache
    gate: GateAddNormCache


class Recurrence(Layer):
    """Tells each time step what came just before it.

    One LSTM reads the past, and hands its state to another that reads the future.

    past: (batch, history, width). future: (batch, horizon, width). h0, c0: (batch, width) or None.
    y: (batch, history + horizon, width).
    """

    def __init__(self, width: int, dropout: float, rng: np.random.Generator) -> None:
        self.encoder = LSTM(width, width, seed=rng)
        self.decoder = LSTM(width, width, seed=rng)
        self.gate = GateAddNorm(width, dropout, seed=rng)

    def forward(
        self, past: Tensor, future: Tensor, h0: Tensor, c0: Tensor, *, train: bool, seed: int | None
    ) -> tuple[Tensor, RecurrenceCache]:
        (encoded, h, c), encoder = self.encoder.forward(past, h0, c0)
        (decoded, _, _), decoder = self.decoder.forward(future, h, c)
        update = self.backend.concatenate(encoded, decoded)
        residual = self.backend.concatenate(past, future)
        y, gate = self.gate.forward(update, residual, train=train, seed=seed)
        return y, RecurrenceCache(encoder, decoder, gate)

    def backward(self, dy: Tensor, cache: RecurrenceCache) -> Backward:
        lengths = (cache.encoder.x.shape[1], cache.decoder.x.shape[1])
        (dupdate, dresidual), gate = self.gate.backward(dy, cache.gate)
        dpast_via_skip, dfuture_via_skip = self.backend.split(dresidual, lengths)
        dencoded, ddecoded = self.backend.split(dupdate, lengths)
        (dfuture, dh, dc), decoder = self.decoder.backward((ddecoded, None, None), cache.decoder)
        (dpast, *dstate), encoder = self.encoder.backward((dencoded, dh, dc), cache.encoder)

        dpast = self.backend.add(dpast, dpast_via_skip)
        dfuture = self.backend.add(dfuture, dfuture_via_skip)
        dh0, dc0 = dstate or (None, None)
        return (dpast, dfuture, dh0, dc0), nested(encoder=encoder, decoder=decoder, gate=gate)

    def flops(self, past: Shape, future: Shape) -> int:
        y = (past[0], past[1] + future[1], past[2])
        return self.encoder.flops(past) + self.decoder.flops(future) + self.gate.flops(y, y)
