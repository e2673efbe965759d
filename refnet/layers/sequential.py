from collections.abc import Iterator
from typing import Any, NamedTuple

from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Grads, Layer, nested
from refnet.layers.checks import Shape, complaint
from refnet.layers.seeds import checked_seed, child_seed


class SequentialCache(NamedTuple):
    layers: tuple[Any, ...]  # each layer's own cache


class Sequential(Layer):
    """Layers one after another. The first gets all the inputs. Parameters are "0.weight", ..."""

    def __init__(self, *layers: Layer) -> None:
        if not layers:
            raise ValueError(complaint(self, "layers", "is empty", "at least one layer"))
        for position, layer in enumerate(layers):
            name = f"layer {position}"
            if not isinstance(layer, Layer):
                raise TypeError(complaint(self, name, f"is {layer!r}", "a refnet.Layer"))
            if layer.device != layers[0].device:
                expected = f"{layers[0].device}, as the first is. Call .on() on the whole"
                raise ValueError(complaint(self, name, f"is on {layer.device}", expected))
        self.layers = layers
        self.backend = layers[0].backend

    def _children(self) -> Iterator[tuple[str, Layer]]:
        return ((str(position), layer) for position, layer in enumerate(self.layers))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"

    def forward(
        self, x: Any, *others: Any, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, SequentialCache]:
        if self.layers[0].dtype is None:  # lists and integers must suit the parameters further on
            x = self.take_input(x)
        inputs, seed = (x, *others), checked_seed(self, seed)
        caches = []
        for position, layer in enumerate(self.layers):
            y, cache = layer.forward(*inputs, train=train, seed=child_seed(seed, position))
            inputs = (y,)
            caches.append(cache)
        return y, SequentialCache(tuple(caches))

    def backward(self, dy: Any, cache: SequentialCache) -> Backward:
        self._check_cache(cache, SequentialCache)
        grads: Grads = {}
        if len(cache.layers) != len(self.layers):
            came = f"is of {len(cache.layers)} layers"
            raise ValueError(complaint(self, "cache", came, str(len(self.layers))))
        for position in reversed(range(len(self.layers))):
            dinputs, own = self.layers[position].backward(dy, cache.layers[position])
            dy = dinputs[0]
            grads = nested(**{str(position): own}) | grads
        return dinputs, grads

    def output_shape(self, *shapes: Shape) -> Shape:
        for layer in self.layers:
            shapes = (layer.output_shape(*shapes),)
        return shapes[0]

    def flops(self, *shapes: Shape) -> int:
        total = 0
        for layer in self.layers:
            total += layer.flops(*shapes)
            shapes = (layer.output_shape(*shapes),)
        return total
