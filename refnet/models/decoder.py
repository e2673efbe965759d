"""Small parts of both GPT-2 and Llama: their common settings, initial weights and a tied head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.initializers import Initializer
from refnet.core.layer import Layer
from refnet.core.tape import Tape, TapeCache
from refnet.layers.gelu import GELU
from refnet.layers.relu import ReLU
from refnet.layers.silu import SiLU
from refnet.models.config import Config, token_ids
from refnet.models.generation import GENERATION_SETTINGS

ACTIVATIONS: dict[str, Callable[[], Layer]] = {
    "gelu": GELU,
    "gelu_new": partial(GELU, "tanh"),
    "gelu_fast": partial(GELU, "tanh"),
    "gelu_pytorch_tanh": partial(GELU, "tanh"),
    "relu": ReLU,
    "silu": SiLU,
    "swish": SiLU,
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(Config):
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    fixed: ClassVar[Mapping[str, Any]] = {
        "add_cross_attention": False,
        "is_causal": True,
        "is_encoder_decoder": False,
        "pruned_heads": {},
    }
    # Older files also hold the settings of generation, which are checked when text is generated.
    irrelevant = GENERATION_SETTINGS

    def __post_init__(self) -> None:
        super().__post_init__()
        ends = token_ids(self, "eos_token_id", self.eos_token_id)
        object.__setattr__(self, "eos_token_id", ends[0] if len(ends) == 1 else ends or None)

    def _check_multiple(self, name: str, divisor: str) -> None:
        if (value := getattr(self, name)) % getattr(self, divisor):
            expected = f"a multiple of {divisor}, which is {getattr(self, divisor)}"
            raise ValueError(checks.error_message(self, name, f"is {value}", expected))


def normal(std: float) -> Initializer:
    return lambda shape, rng: std * rng.standard_normal(shape, "float32")


class TiedHead(Layer):
    """x @ weight.T, with the embedding's weight as an input, so that the model lists it once."""

    def forward(
        self, x: Any, weight: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, TapeCache]:
        tape = Tape(self, train, seed)
        x, weight = tape.input(x), tape.input(weight, "weight")
        logits = tape.matmul(x.reshape(-1, x.shape[-1]), weight, transpose_b=True)
        return tape.finish(logits.reshape(*x.shape[:-1], weight.shape[0]))
