from refnet.layers.backends import Tensor
from refnet.layers.normalizer import Normalizer
from refnet.layers.registry import register


@register("log_softmax")
class LogSoftmax(Normalizer):
    """x - log(sum(exp(x))) along `axis`. An entry of -inf is masked out."""

    def _apply(self, x: Tensor) -> Tensor:
        return self.backend.log_softmax_forward(x)

    def _pull_back(self, dy: Tensor, y: Tensor) -> Tensor:
        return self.backend.log_softmax_backward(dy, y)
