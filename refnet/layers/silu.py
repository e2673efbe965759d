from refnet.layers.activation import Activation
from refnet.layers.backends import Tensor
from refnet.layers.registry import register


@register("silu")
class SiLU(Activation):
    """x * sigmoid(x), also called swish."""

    _flops_per_element = 4

    def _apply(self, x: Tensor) -> Tensor:
        return self.backend.silu_forward(x)

    def _pull_back(self, dy: Tensor, x: Tensor) -> Tensor:
        return self.backend.silu_backward(dy, x)
