from refnet.layers import checks
from refnet.layers.activation import Activation
from refnet.layers.backends import Tensor
from refnet.layers.registry import register


@register("gelu")
class GELU(Activation):
    """x * cdf(x), with the standard normal cdf or, for approximate="tanh", a curve close to it."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = checks.choice(self, "approximate", approximate, ("none", "tanh"))
        self._flops_per_element = 8 if approximate == "tanh" else 4

    def _apply(self, x: Tensor) -> Tensor:
        return self.backend.gelu_forward(x, self.approximate == "tanh")

    def _pull_back(self, dy: Tensor, x: Tensor) -> Tensor:
        return self.backend.gelu_backward(dy, x, self.approximate == "tanh")
