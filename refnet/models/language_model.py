"""What GPT-2 and Llama share: a head that scores the next token, and the loop that writes text."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from refnet._util.dtypes import compute_type
from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.checks import Shape, error_message
from refnet.core.initializers import Seed
from refnet.core.inputs import as_labels, as_numbers, check_labels
from refnet.core.layer import Layer
from refnet.core.tape import Tape, TapeCache
from refnet.layers.linear import Linear
from refnet.models.decoder import TiedHead, normal, token_ids
from refnet.models.hub import from_extra
from refnet.models.pretrained import Pretrained
from refnet.models.sampling import Sampler
from refnet.models.self_attention import KeyValueCache

GENERATION_CONFIG, TOKENIZER = "generation_config.json", "tokenizer.json"


class LanguageModel(Pretrained):
    """ids: (batch, time). logits: (batch, time, vocab_size), for the token after each position."""

    embedding_name: ClassVar[str]  # the parameter that a tied head shares
    max_positions: int
    lm_head: Layer

    def _head(self, width: int, rng: np.random.Generator) -> Layer:
        if self.config.tie_word_embeddings:
            return TiedHead()
        init = normal(self.config.initializer_range)
        return Linear(width, self.config.vocab_size, bias=False, weight_init=init, seed=rng)

    def forward(
        self,
        ids: Any,
        *,
        past: KeyValueCache | None = None,
        train: bool = False,
        seed: int | None = None,
    ) -> tuple[Tensor, TapeCache]:
        """With `past`, the ids continue its text, and only the last position gets logits."""
        tape = Tape(self, train, seed)
        ids = as_labels(self, "ids", self._take_ids(ids), self.backend, self.config.vocab_size)
        ids, time = tape.labels(ids), ids.shape[1]
        x = getattr(self, self.base_name)(ids, past=past)
        if past:
            past.length += time
            _, x = x.split([time - 1, 1], axis=1)
        weight = [tape.param(self.embedding_name)] if self.config.tie_word_embeddings else []
        return tape.finish(self.lm_head(x, *weight))

    def output_shape(self, ids: Shape) -> Shape:
        if checks.shape(self, "ids", ids)[-1:] == (0,):
            raise ValueError(error_message(self, "ids", "is empty", "at least one token"))
        batch, time = checks.matching(self, "ids", ids, "batch", "time")
        if time > self.max_positions:
            expected = f"at most {self.max_positions}, the positions that the model has"
            raise ValueError(error_message(self, "ids", f"has {time} tokens", expected))
        return batch, time, self.config.vocab_size

    def generate(
        self,
        ids: Any,
        max_new_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: Seed = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> np.ndarray:
        """The prompts, of shape (batch, time), followed by their new tokens.

        It is greedy, unless `temperature`, `top_k` or `seed` asks for sampling. A text ends with
        the model's end-of-text token, or with one of `eos_token_id` if that is given. It is then
        padded until all have ended.
        """
        options: Any = {"temperature": temperature, "top_k": top_k, "seed": seed}
        new = self.stream(ids, max_new_tokens, eos_token_id=eos_token_id, **options)
        return np.column_stack([self._prompts(ids), *new])

    def stream(
        self,
        ids: Any,
        max_new_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: Seed = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> Iterator[np.ndarray]:
        """As `generate`, but it yields each step's tokens, of shape (batch,), when it has them."""
        ids, sample = self._prompts(ids), Sampler(self, temperature, top_k, seed)
        room = self.max_positions - ids.shape[1]
        if checks.integer(self, "max_new_tokens", max_new_tokens, least=0) > room:
            got = f"is {max_new_tokens} after a prompt of {ids.shape[1]}"
            expected = f"at most {room}, since the model has {self.max_positions} positions"
            raise ValueError(error_message(self, "max_new_tokens", got, expected))
        ends = self._special_ids("eos_token_id")
        if eos_token_id is not None:
            ends = token_ids(self, "eos_token_id", eos_token_id)
        padding = [pad for pad in self._special_ids("pad_token_id") if pad >= 0] or ends or [0]

        def steps(ids: np.ndarray) -> Iterator[np.ndarray]:
            past, has_ended = KeyValueCache(), np.zeros(len(ids), bool)
            for _ in range(max_new_tokens):
                if has_ended.all():
                    return
                logits = np.asarray(self(ids, past=past))[:, 0]
                tokens = sample(logits.astype(compute_type(logits.dtype), copy=False))
                yield np.where(has_ended, padding[0], tokens)
                has_ended |= np.isin(tokens, ends)
                ids = tokens[:, None]

        return steps(ids)  # The checks above run at once, and not at the first token.

    def _take_ids(self, ids: Any) -> Tensor:
        if isinstance(ids, str):
            expected = "token ids, as from [model.tokenizer.encode(text).ids]"
            raise TypeError(error_message(self, "ids", "is text", expected))
        ids = as_numbers(self, "ids", ids, self.backend)
        self.output_shape(ids.shape)
        return ids

    def _prompts(self, ids: Any) -> np.ndarray:
        return check_labels(self, "ids", self._take_ids(ids), self.config.vocab_size)

    def _special_ids(self, name: str) -> list[int]:
        value = self.read_json(GENERATION_CONFIG).get(name)
        return token_ids(self, name, getattr(self.config, name) if value is None else value)

    @cached_property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer` that came with the weights."""
        if TOKENIZER not in self.files:
            remedy = (
                "transformers writes one with AutoTokenizer.from_pretrained and save_pretrained"
            )
            raise FileNotFoundError(f"the model came with no {TOKENIZER}; {remedy}")
        tokenizers = from_extra("tokenizers", "text")
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.files[TOKENIZER].decode("utf-8-sig"))
        except Exception as error:  # tokenizers raises no narrower kind
            raise ValueError(f"{TOKENIZER} cannot be read ({error})") from None
        tokenizer.no_truncation()  # A file may keep these two from its training run.
        tokenizer.no_padding()
        return tokenizer

    def _tied_names(self) -> dict[str, str]:
        return {"lm_head.weight": self.embedding_name} if self.config.tie_word_embeddings else {}
