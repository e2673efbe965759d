from typing import Any, NamedTuple

from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape, error_message
from refnet.core.inference import infer, needs_cache
from refnet.core.layer import Backward, Grads, Layer, nested
from refnet.core.seeds import checked_seed, child_seed
from refnet.core.tree import Tree


@cache_type
class SequentialCache(NamedTuple):
    layers: tuple[Any, ...]  # each layer's own cache


class Sequential(Layer):
    """Layers one after another. The first gets all the inputs. Parameters are "0.weight", ..."""

    def __init__(self, *layers: Layer) -> None:
        if not layers:
            raise ValueError(error_message(self, "layers", "is empty", "at least one layer"))
        for position, layer in enumerate(layers):
            name = f"layer {position}"
            if not isinstance(layer, Layer):
                raise TypeError(error_message(self, name, f"is {layer!r}", "a refnet.Layer"))
            if layer.device != layers[0].device:
                expected = f"{layers[0].device}, as the first is. Call .on() on the whole"
                raise ValueError(error_message(self, name, f"is on {layer.device}", expected))
        self.layers = layers
        self.backend = layers[0].backend

    def _attributes(self) -> dict[str, Any]:
        """The layers go by their positions alone. A subclass may keep further children."""
        attributes = super()._attributes()
        layers = {"": attributes.pop("layers", ())}
        if not (further := Tree(attributes, Layer).layers):
            return layers
        listed = Tree(layers, Layer).name_by_id
        return layers | {name: child for name, child in further.items() if id(child) not in listed}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"

    def forward(
        self, x: Any, *others: Any, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, SequentialCache]:
        # A first layer with no parameters would make float64 of a list, whatever the others need.
        if self.layers[0].dtype is None:
            x = self.take_input(x)
        inputs, seed = (x, *others), checked_seed(self, seed)
        caches = []
        for position, layer in enumerate(self.layers):
            mode = {"train": train, "seed": child_seed(seed, position)}
            if needs_cache(self):
                y, cache = layer.forward(*inputs, **mode)
                caches.append(cache)
            else:
                y = infer(layer, *inputs, **mode)
            inputs = (y,)
        return y, SequentialCache(tuple(caches))

    def backward(self, dy: Any, cache: SequentialCache) -> Backward:
        check_cache(self, cache, SequentialCache)
        if len(cache.layers) != len(self.layers):
            got = f"is of {len(cache.layers)} layers"
            raise ValueError(error_message(self, "cache", got, str(len(self.layers))))
        grads: dict[str, Grads] = {str(position): {} for position in range(len(self.layers))}
        for position in reversed(range(len(self.layers))):
            dinputs, grads[str(position)] = self.layers[position].backward(
                dy, cache.layers[position]
            )
            dy = dinputs[0]
        return dinputs, nested(**grads)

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
