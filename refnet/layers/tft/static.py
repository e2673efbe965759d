from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested, numbered
from refnet.layers.checks import Shape
from refnet.layers.grn import GatedResidualNetwork, GRNCache
from refnet.layers.seeds import child_seed
from refnet.layers.tft.inputs import InputGroup, InputGroupCache


class Contexts(NamedTuple):
    """What the static variables tell the other parts: each (batch, width), or all None."""

    past: Tensor = None  # one context steers the selection of both past and future variables
    future: Tensor = None
    h0: Tensor = None
    c0: Tensor = None
    enrichment: Tensor = None


class StaticEncoderCache(NamedTuple):
    inputs: InputGroupCache
    contexts: tuple[GRNCache, ...]


class StaticEncoder(Layer):
    """From the variables that do not change with time, the four contexts."""

    def __init__(
        self,
        numeric: int,
        categorical: tuple[int, ...],
        width: int,
        dropout: float,
        rng: np.random.Generator,
    ) -> None:
        self.inputs = InputGroup(numeric, categorical, width, None, dropout, rng)
        self.contexts = [
            GatedResidualNetwork(
                width, width, width, dropout=dropout, eps=1e-5, affine=True, seed=rng
            )
            for _ in ("selection", "h0", "c0", "enrichment")
        ]

    def forward(
        self, numbers: Tensor, codes: Any, *, train: bool, seed: int | None
    ) -> tuple[Contexts, StaticEncoderCache]:
        selected, inputs = self.inputs.forward(
            numbers, codes, train=train, seed=child_seed(seed, 0)
        )
        results = [
            grn.forward(selected, train=train, seed=child_seed(seed, 1 + position))
            for position, grn in enumerate(self.contexts)
        ]
        (selection, *others), contexts = zip(*results, strict=True)
        return Contexts(selection, selection, *others), StaticEncoderCache(inputs, contexts)

    def backward(self, dy: Contexts, cache: StaticEncoderCache) -> Backward:
        dvectors = (self.backend.add(dy.past, dy.future), dy.h0, dy.c0, dy.enrichment)
        results = [
            grn.backward(dvectors[position], cache.contexts[position])
            for position, grn in enumerate(self.contexts)
        ]
        dselected = reduce(self.backend.add, (dvector for (dvector,), _ in results))
        (dnumbers, _, _), inputs = self.inputs.backward(dselected, cache.inputs)
        contexts = numbered(grads for _, grads in results)
        return (dnumbers, None), nested(inputs=inputs, contexts=contexts)

    def flops(self, context: Shape) -> int:
        return self.inputs.flops(context) + sum(grn.flops(context) for grn in self.contexts)


class NoStatic(Layer):
    """In place of the encoder, in a model with no static variables: there are no contexts."""

    def forward(self, *unused: Any, **mode: Any) -> tuple[Contexts, None]:
        return Contexts(), None

    def backward(self, dy: Contexts, cache: None) -> Backward:
        return (None, None), {}

    def flops(self, context: Shape) -> int:
        return 0
