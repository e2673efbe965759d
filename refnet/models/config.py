"""A model's settings, under the names that they have in transformers' config.json."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from refnet.core import checks
from refnet.models.checkpoint import CONFIG


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What transformers may write into any config, and which does not change what a model computes.
BOOKKEEPING = names("""
    architectures model_type dtype torch_dtype name_or_path id2label label2id num_labels
    use_cache return_dict return_dict_in_generate output_attentions output_hidden_states
    output_past output_scores gradient_checkpointing chunk_size_feed_forward torchscript
    use_bfloat16 tf_legacy_loss attn_implementation tie_encoder_decoder is_decoder
    tokenizer_class task_specific_params finetuning_task problem_type transformers.js_config
""")


def check_settings(
    file: str, settings: Mapping[str, Any], allowed: Collection[str], fixed: Mapping[str, Any]
) -> None:
    """Refuse any setting that refnet does not implement, since it may change the result.

    An `allowed` setting may have any value, and a `fixed` one only the value given there.
    """
    for name, value in settings.items():
        is_note = name.startswith("_") or name.endswith("_version")
        if is_note or value is None or name in allowed:
            continue
        if name not in fixed:
            raise ValueError(
                f"{file}: refnet does not implement the setting {reprlib.repr(name)}. "
                "If it does not affect the model, remove it from the file"
            )
        if value != fixed[name]:
            expected = f"{fixed[name]!r}, since refnet implements nothing else"
            raise ValueError(f"{file}: {name} is {reprlib.repr(value)}; expected {expected}")


def token_ids(owner: object, name: str, value: Any) -> list[int]:
    """transformers writes a special token as an id, a list of ids, or None."""
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [checks.integer(owner, name, token) for token in values]


@dataclass(frozen=True)
class Config:
    """The fields of a subclass are the settings that refnet implements."""

    sizes: ClassVar[tuple[str, ...]] = ()  # the fields that set the length of a tensor's axis
    block_counts: ClassVar[tuple[str, ...]] = ()  # the fields that count blocks
    fixed: ClassVar[Mapping[str, Any]] = {}  # settings of which only this value is implemented
    irrelevant: ClassVar[frozenset[str]] = frozenset()  # other settings that change no logits
    # What transformers assumes where a file leaves a setting out, if the field's default differs.
    assumed: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self) -> None:
        """Check each plain field by its type. A subclass checks the others."""
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool:
                value = checks.flag(self, name, value)
            elif field.type is float:
                value = checks.not_negative(self, name, value)
            elif field.type is int or (field.type == int | None and value is not None):
                value = checks.integer(self, name, value, None if "token_id" in name else 1)
            object.__setattr__(self, name, value)  # as Python's own types, which JSON can hold

    @classmethod
    def from_json(cls, settings: dict[str, Any]) -> Self:
        implemented = {field.name for field in fields(cls)}
        check_settings(CONFIG, settings, implemented | BOOKKEEPING | cls.irrelevant, cls.fixed)
        given = {name: value for name, value in settings.items() if name in implemented}
        return cls(**{**cls.assumed, **given})
