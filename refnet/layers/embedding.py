from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape, error_message
from refnet.core.initializers import Initializer, Seed, generator, initialize, is_shapes_only
from refnet.core.inputs import as_labels, as_numbers
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.cpu.embedding import embedding_backward, embedding_forward


@cache_type
class EmbeddingCache(NamedTuple):
    indices: Tensor  # int64
    weight: Tensor


@register("embedding")
class Embedding(Layer):
    """A table of vectors: weight[indices], for indices of any shape.

    weight: (num_embeddings, embedding_dim). Its row `padding_idx` starts as zeros and gets no
    gradient. A negative one counts from the end.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        weight_init: Initializer = "gaussian",
        seed: Seed = None,
    ) -> None:
        self.num_embeddings = checks.integer(self, "num_embeddings", num_embeddings, least=1)
        self.embedding_dim = checks.integer(self, "embedding_dim", embedding_dim, least=1)
        shape, rng = (self.num_embeddings, self.embedding_dim), generator(self, seed)
        weight = initialize(self, "weight_init", weight_init, shape, shape[1], rng)
        self.padding_idx = None if padding_idx is None else self._entry(padding_idx)
        if self.padding_idx is not None and not is_shapes_only():
            weight[self.padding_idx] = 0
        self.params = {"weight": weight}

    def _entry(self, padding_idx: int) -> int:
        index, entries = checks.integer(self, "padding_idx", padding_idx), self.num_embeddings
        if not -entries <= index < entries:
            expected = f"{-entries} to {entries - 1}"
            raise ValueError(error_message(self, "padding_idx", f"is {index}", expected))
        return index % entries

    def forward(
        self, indices: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, EmbeddingCache]:
        indices = as_numbers(self, "indices", indices, self.backend)
        indices = as_labels(self, "indices", indices, self.backend, self.num_embeddings)
        weight = self._own_params["weight"].value  # The backward pass needs only its shape.
        y = self.backend.run(embedding_forward, weight, indices.reshape(-1))
        cache = EmbeddingCache(indices, weight)
        return y.reshape(self.output_shape(indices.shape)), cache

    def backward(self, dy: Any, cache: EmbeddingCache) -> Backward:
        check_cache(self, cache, EmbeddingCache)
        indices, weight = cache
        dy = self.take_gradient(dy, self.output_shape(indices.shape), weight.dtype)
        dy = dy.reshape(-1, self.embedding_dim)
        padding_idx = -1 if self.padding_idx is None else self.padding_idx
        dweight = self.backend.run(embedding_backward, dy, weight, indices.reshape(-1), padding_idx)
        return (None,), {"weight": dweight}

    def output_shape(self, indices: Shape) -> Shape:
        return (*checks.shape(self, "indices", indices), self.embedding_dim)

    def flops(self, indices: Shape) -> int:
        self.output_shape(indices)
        return 0
