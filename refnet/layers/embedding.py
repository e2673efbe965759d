from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer
from refnet.layers.checks import Shape
from refnet.layers.initializers import Initializer, Seed, generator, initialize
from refnet.layers.intake import as_labels, as_numbers
from refnet.layers.registry import register


class EmbeddingCache(NamedTuple):
    indices: Tensor  # int64
    weight: Tensor


@register("embedding")
class Embedding(Layer):
    """A table of vectors: weight[indices], for indices of any shape.

    weight: (num_embeddings, embedding_dim).
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        weight_init: Initializer = "gaussian",
        seed: Seed = None,
    ) -> None:
        self.num_embeddings = checks.integer(self, "num_embeddings", num_embeddings, least=1)
        self.embedding_dim = checks.integer(self, "embedding_dim", embedding_dim, least=1)
        shape, rng = (self.num_embeddings, self.embedding_dim), generator(self, seed)
        self.params = {"weight": initialize(self, "weight_init", weight_init, shape, shape[1], rng)}

    def forward(
        self, indices: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, EmbeddingCache]:
        indices = as_numbers(self, "indices", indices, self.backend)
        indices = as_labels(self, "indices", indices, self.backend, self.num_embeddings)
        weight = self.params["weight"]
        y = self.backend.embedding_forward(weight, indices.reshape(-1))
        return y.reshape(self.output_shape(indices.shape)), EmbeddingCache(indices, weight)

    def backward(self, dy: Any, cache: EmbeddingCache) -> Backward:
        self._check_cache(cache, EmbeddingCache)
        indices, weight = cache
        dy = self.take_gradient(dy, self.output_shape(indices.shape), weight.dtype)
        dweight = self.backend.embedding_backward(
            dy.reshape(-1, self.embedding_dim), weight, indices.reshape(-1)
        )
        return (None,), {"weight": dweight}

    def output_shape(self, indices: Shape) -> Shape:
        return (*checks.shape(self, "indices", indices), self.embedding_dim)

    def flops(self, indices: Shape) -> int:
        self.output_shape(indices)
        return 0
