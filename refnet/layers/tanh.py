from refnet.layers.activation import Activation
from refnet.layers.backends import Tensor
from refnet.layers.registry import register


@register("tanh")
class Tanh(Activation):
    """tanh(x)."""

    def _apply(self, x: Tensor) -> Tensor:
        return self.backend.tanh_forward(x)

    def _pull_back(self, dy: Tensor, x: Tensor) -> Tensor:
        return self.backend.tanh_backward(dy, x)
