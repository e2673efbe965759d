from refnet.layers.activation import Activation
from refnet.layers.backends import Tensor
from refnet.layers.registry import register


@register("sigmoid")
class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    _flops_per_element = 3

    def _apply(self, x: Tensor) -> Tensor:
        return self.backend.sigmoid_forward(x)

    def _pull_back(self, dy: Tensor, x: Tensor) -> Tensor:
        return self.backend.sigmoid_backward(dy, x)
