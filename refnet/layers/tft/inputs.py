from typing import Any, NamedTuple

import numpy as np

from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested, numbered
from refnet.layers.checks import Shape
from refnet.layers.embedding import Embedding
from refnet.layers.linear import Linear
from refnet.layers.stacking import stack, unstack
from refnet.layers.variable_selection import VariableSelectionCache, VariableSelectionNetwork


class InputGroupCache(NamedTuple):
    embeddings: tuple[Any, ...]
    selection: VariableSelectionCache


class InputGroup(Layer):
    """The static, the past or the future variables: each becomes a vector, and those become one.

    numbers: (..., numeric). codes: (..., len(categorical)), on the host. y: (..., width).
    """

    def __init__(
        self,
        numeric: int,
        categorical: tuple[int, ...],
        width: int,
        context_dim: int | None,
        dropout: float,
        rng: np.random.Generator,
    ) -> None:
        self.numeric = numeric
        self.embeddings: list[Layer] = [
            *(Linear(1, width, bias_init=_spread, seed=rng) for _ in range(numeric)),
            *(Embedding(classes, width, seed=rng) for classes in categorical),
        ]
        variables = len(self.embeddings)
        self.selection = VariableSelectionNetwork(variables, width, context_dim, dropout, seed=rng)

    def forward(
        self, numbers: Tensor, codes: Any, context: Tensor = None, *, train: bool, seed: int | None
    ) -> tuple[Tensor, InputGroupCache]:
        columns = []
        if self.numeric:
            columns += unstack(self.backend, numbers.reshape(*numbers.shape, 1))
        if codes is not None:
            columns += list(np.moveaxis(codes, -1, 0))
        results = [layer.forward(x) for layer, x in zip(self.embeddings, columns, strict=True)]
        vectors, embeddings = zip(*results, strict=True)
        stacked = stack(self.backend, vectors)
        y, selection = self.selection.forward(stacked, context, train=train, seed=seed)
        return y, InputGroupCache(embeddings, selection)

    def backward(self, dy: Tensor, cache: InputGroupCache) -> Backward:
        (dstacked, *dcontext), selection = self.selection.backward(dy, cache.selection)
        results = [
            self.embeddings[v].backward(dvector, cache.embeddings[v])
            for v, dvector in enumerate(unstack(self.backend, dstacked))
        ]
        dnumbers = None
        if dcolumns := [dcolumn for (dcolumn,), _ in results[: self.numeric]]:
            dnumbers = stack(self.backend, dcolumns).reshape(*dy.shape[:-1], self.numeric)

        grads = nested(embeddings=numbered(grads for _, grads in results), selection=selection)
        return (dnumbers, None, dcontext[0] if dcontext else None), grads

    def flops(self, y: Shape, context: Shape | None = None) -> int:
        *leading, width = y
        linear = sum(layer.flops((*leading, 1)) for layer in self.embeddings[: self.numeric])
        return linear + self.selection.flops((*leading, len(self.embeddings), width), context)


class NoInputs(Layer):
    """In place of a past or future group with no variables: each time step's vector is 0."""

    def __init__(self, width: int) -> None:
        self.width = width

    def forward(self, numbers: Tensor, *unused: Any, **mode: Any) -> tuple[Tensor, None]:
        return self.backend.zeros((*numbers.shape[:-1], self.width), numbers.dtype), None

    def backward(self, dy: Tensor, cache: None) -> Backward:
        return (None, None, self.backend.zeros((dy.shape[0], self.width), dy.dtype)), {}

    def flops(self, y: Shape, context: Shape | None) -> int:
        return 0


def _spread(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """With no bias a number's vector has one direction, and layer norm keeps little but a sign."""
    return rng.uniform(-1, 1, shape)
