from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape, error_message
from refnet.core.initializers import Initializer, Seed, generator, initialize
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.cpu.lstm import lstm_backward, lstm_forward

CELL_FLOPS = 15  # for each unit: three sigmoids, two tanhs, three products and a sum


@cache_type
class LSTMCache(NamedTuple):
    x: Tensor
    has_state: bool  # whether h0 and c0 were given
    weight_ih: Tensor
    weight_hh: Tensor
    gates: Tensor  # (batch, time, 4 * hidden): i, f, g and o, before their sigmoid or tanh
    h_before: Tensor  # (batch, time, hidden): the state that each step started from
    c_before: Tensor


@register("lstm")
class LSTM(Layer):
    """One layer of long short-term memory: y, h_n, c_n = lstm(x), or lstm(x, h0, c0).

        i, f, g, o = x[:, t] @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = y[:, t] = sigmoid(o) * tanh(c)

    x: (batch, time, input_size). y: (batch, time, hidden_size). The states, which start at 0 unless
    they are given: (batch, hidden_size). `dy` is (dy, dh_n, dc_n), where None stands for zeros.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.input_size = features = checks.integer(self, "input_size", input_size, least=1)
        self.hidden_size = hidden = checks.integer(self, "hidden_size", hidden_size, least=1)

        rng, gates = generator(self, seed), 4 * hidden
        self.params = {
            "weight_ih": initialize(
                self, "weight_init", weight_init, (gates, features), features, rng
            ),
            "weight_hh": initialize(self, "weight_init", weight_init, (gates, hidden), hidden, rng),
            "bias_ih": initialize(self, "bias_init", bias_init, (gates,), features, rng),
            "bias_hh": initialize(self, "bias_init", bias_init, (gates,), hidden, rng),
        }

    def forward(
        self,
        x: Any,
        h0: Any = None,
        c0: Any = None,
        *,
        train: bool = False,
        seed: int | None = None,
    ) -> tuple[tuple[Tensor, Tensor, Tensor], LSTMCache]:
        x, h, c = self.take_input(x), self.take_optional(h0, "h0"), self.take_optional(c0, "c0")
        _, state_shape, _ = self.output_shape(*checks.shapes_of(x, h, c))
        has_state = h is not None
        if h is None or c is None:
            h = c = self.backend.zeros(state_shape, x.dtype)
        weight_ih, weight_hh, *biases = map(self._param, self._own_params)
        y, h, c, history = self.backend.run(lstm_forward, x, h, c, weight_ih, weight_hh, *biases)
        return (y, h, c), LSTMCache(x, has_state, weight_ih, weight_hh, *history)

    def backward(self, dy: Any, cache: LSTMCache) -> Backward:
        check_cache(self, cache, LSTMCache)
        x, has_state, weight_ih, weight_hh, *history = cache
        dy, dh, dc = self._take_gradients(dy, x)
        dx, dh, dc, *grads = self.backend.run(
            lstm_backward, dy, dh, dc, x, weight_ih, weight_hh, tuple(history)
        )
        return (dx, dh, dc) if has_state else (dx,), dict(zip(self._own_params, grads, strict=True))

    def _take_gradients(self, dy: Any, x: Tensor) -> list[Tensor]:
        expected = "a tuple (dy, dh_n, dc_n), in which None stands for zeros"
        if not isinstance(dy, tuple | list):
            raise TypeError(error_message(self, "dy", "is not a tuple", expected))
        if len(dy) != 3:
            raise ValueError(error_message(self, "dy", f"has {len(dy)} entries", expected))
        return [
            self.backend.zeros(shape, x.dtype)
            if part is None
            else self.take_gradient(part, shape, x.dtype, f"dy[{position}]")
            for position, (part, shape) in enumerate(
                zip(dy, self.output_shape(x.shape), strict=True)
            )
        ]

    def output_shape(self, x: Shape, h0: Shape | None = None, c0: Shape | None = None) -> Any:
        """The shapes of y, h_n and c_n."""
        x = checks.matching(self, "x", x, "batch", "time", self.input_size)
        state = (x[0], self.hidden_size)
        for name, given in (("h0", h0), ("c0", c0)):
            if given is not None:
                checks.matching(self, name, given, *state)
            elif (h0, c0) != (None, None):
                raise ValueError(
                    error_message(self, name, "is missing", "both h0 and c0, or neither")
                )
        return (*x[:2], self.hidden_size), state, state

    def flops(self, x: Shape, h0: Shape | None = None, c0: Shape | None = None) -> int:
        batch, time, hidden = self.output_shape(x, h0, c0)[0]
        gate = 2 * (self.input_size + hidden) + 3  # two products, two biases and their sum
        return batch * time * hidden * (4 * gate + CELL_FLOPS)
