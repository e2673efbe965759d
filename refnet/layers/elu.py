from refnet.layers import checks
from refnet.layers.activation import Activation
from refnet.layers.backends import Tensor
from refnet.layers.registry import register


@register("elu")
class ELU(Activation):
    """x where x > 0, else alpha * (exp(x) - 1). The gradient at 0 is alpha."""

    _flops_per_element = 2

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = checks.number(self, "alpha", alpha)

    def _apply(self, x: Tensor) -> Tensor:
        return self.backend.elu_forward(x, self.alpha)

    def _pull_back(self, dy: Tensor, x: Tensor) -> Tensor:
        return self.backend.elu_backward(dy, x, self.alpha)
