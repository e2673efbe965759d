from refnet.layers.backends import Tensor
from refnet.layers.normalizer import Normalizer
from refnet.layers.registry import register


@register("softmax")
class Softmax(Normalizer):
    """exp(x) / sum(exp(x)) along `axis`. An entry of -inf is masked out."""

    def _apply(self, x: Tensor) -> Tensor:
        return self.backend.softmax_forward(x)

    def _pull_back(self, dy: Tensor, y: Tensor) -> Tensor:
        return self.backend.softmax_backward(dy, y)
