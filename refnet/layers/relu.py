from refnet.layers.activation import Activation
from refnet.layers.backends import Tensor
from refnet.layers.registry import register


@register("relu")
class ReLU(Activation):
    """max(x, 0). The gradient at 0 is 0."""

    def _apply(self, x: Tensor) -> Tensor:
        return self.backend.relu_forward(x)

    def _pull_back(self, dy: Tensor, x: Tensor) -> Tensor:
        return self.backend.relu_backward(dy, x)
