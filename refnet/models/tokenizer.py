"""A checkpoint's tokenizer, as transformers' AutoTokenizer builds it from several files.

tokenizer.json holds a whole tokenizer, but it does not have the last word. tokenizer_config.json
names a class, which may replace the steps around the vocabulary, and it may add tokens. Older
checkpoints keep those tokens in special_tokens_map.json and added_tokens.json.
"""

import json
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from refnet.core import checks
from refnet.core.checks import error_message
from refnet.models.checkpoint import (
    ADDED_TOKENS,
    CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    to_json,
)
from refnet.models.config import check_settings, names
from refnet.models.hub import from_extra, not_cached
from refnet.models.pretrained import Pretrained

GENERIC = "PreTrainedTokenizerFast"  # the class that takes tokenizer.json as it is
# The classes that refnet implements, and the special tokens that each has unless told otherwise.
CLASSES: dict[str, dict[str, str]] = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "PreTrainedTokenizer": {},
    "TokenizersBackend": {},
}
# In this order, the special tokens that the vocabulary lacks get their ids.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
EXTRA = "extra_special_tokens"
ADDITIONAL = "additional_special_tokens"  # the older name of the same setting

IMPLEMENTED = {EXTRA, ADDITIONAL} | names("""
    tokenizer_class added_tokens_decoder model_specific_special_tokens add_prefix_space legacy
    split_special_tokens
""")
FIXED = {
    "do_lower_case": False,
    "fix_mistral_regex": False,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": False,
}
# These concern batches and chats. They stay true of a tokenizer that has been changed.
USAGE = names("""
    model_max_length max_len max_length stride padding_side truncation_side truncation_strategy
    pad_to_multiple_of pad_token_type_id model_input_names processor_class chat_template
    use_default_system_prompt response_template response_schema chat_control_tokens
    sanitize_control_tokens padding truncation return_tensors
""")
# transformers ignores these where there is a tokenizer.json. In particular, that file's
# post-processor decides whether a text gets a first or a last token, and add_bos_token does not.
IRRELEVANT = USAGE | names("""
    add_bos_token add_eos_token errors sp_model_kwargs spaces_between_special_tokens trim_offsets
    vocab_size backend use_fast from_slow is_local local_files_only name_or_path tokenizer_file
    vocab_file merges_file special_tokens_map_file
""")


def read_tokenizer(model: Pretrained) -> Any:
    """The `tokenizers.Tokenizer` that the model's files describe."""
    if TOKENIZER in model.uncached_files:
        raise not_cached(f"the model's {TOKENIZER}")
    if TOKENIZER not in model.files:
        remedy = "transformers writes one with AutoTokenizer.from_pretrained and save_pretrained"
        raise FileNotFoundError(f"the model came with no {TOKENIZER}; {remedy}")
    tokenizers = from_extra("tokenizers", "text")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(model.files[TOKENIZER].decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises no narrower kind
        raise ValueError(f"{TOKENIZER} cannot be read ({error})") from None
    tokenizer.no_truncation()  # A file may keep these two from its training run.
    tokenizer.no_padding()

    settings = _read_settings(model, is_bpe=isinstance(tokenizer.model, tokenizers.models.BPE))
    kind = _class_of(model, tokenizer, settings)
    numbered = _numbered_tokens(model, tokenizer, settings)
    if kind == "GPT2Tokenizer":
        tokenizer = _as_gpt2(tokenizer, settings)
    elif kind == "LlamaTokenizer":
        tokenizer = _as_llama(tokenizer, settings)
    _add_tokens(tokenizer, numbered, CLASSES[kind] | _special_tokens(model, settings))
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return tokenizer


def files_with_tokenizer(model: Pretrained, tokenizer: Any) -> dict[str, bytes]:
    """The model's files, in which this tokenizer takes the place of the one that they describe."""
    # A tokenizer from transformers wraps a tokenizers.Tokenizer, and adds special tokens' roles.
    given_roles = getattr(tokenizer, "special_tokens_map", {})
    tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(tokenizer, from_extra("tokenizers", "text").Tokenizer):
        got = f"is a {type(tokenizer).__name__}"
        expected = "a tokenizers.Tokenizer, or a tokenizer from transformers"
        raise TypeError(error_message(model, "tokenizer", got, expected))
    try:
        contents = tokenizer.to_str()
    except Exception as error:  # as for a step that is written in Python
        raise ValueError(f"the tokenizer cannot be saved ({error})") from None

    old: dict[str, Any] = {}
    with suppress(OSError, TypeError, ValueError):  # The old files may be absent, or refused.
        old = model.read_json(TOKENIZER_CONFIG)
        original = read_tokenizer(model)
        splits_alike = original.encode_special_tokens == tokenizer.encode_special_tokens
        if not given_roles and splits_alike and original.to_str() == contents:
            return dict(model.files)
        kind = _class_of(model, original, old)
        old = CLASSES[kind] | _special_tokens(model, old)

    # A special token keeps its role only if the tokenizer has it, since loading would add it.
    added = tokenizer.get_added_tokens_decoder().values()
    special = [token.content for token in added if token.special]
    known = old | given_roles
    roles = {name: _content(value) for name, value in known.items() if _names_a_token(name, value)}
    roles = {name: content for name, content in roles.items() if content in special}
    settings = {name: value for name, value in old.items() if name in USAGE} | roles
    settings[EXTRA] = [token for token in special if token not in roles.values()]
    settings["split_special_tokens"] = tokenizer.encode_special_tokens
    settings["tokenizer_class"] = GENERIC
    others = {name: data for name, data in model.files.items() if name not in TOKENIZER_FILES}
    return others | {TOKENIZER: contents.encode(), TOKENIZER_CONFIG: to_json(settings)}


def _read_settings(model: Pretrained, is_bpe: bool) -> dict[str, Any]:
    settings = model.read_json(TOKENIZER_CONFIG)
    known = IMPLEMENTED | IRRELEVANT | {name for name in settings if name.endswith("_token")}
    # transformers can delete the spaces before punctuation in decoding, but never does so for BPE.
    clean_up = {"clean_up_tokenization_spaces": False}
    check_settings(
        TOKENIZER_CONFIG, settings, known.union(clean_up) if is_bpe else known, FIXED | clean_up
    )
    for name in ("add_prefix_space", "legacy", "split_special_tokens"):
        if settings.get(name) is not None:
            checks.flag(model, f"{name} in {TOKENIZER_CONFIG}", settings[name])
    return settings


# The steps around the vocabulary


def _class_of(model: Pretrained, tokenizer: Any, settings: Mapping[str, Any]) -> str:
    from tokenizers.models import BPE

    is_bpe = isinstance(tokenizer.model, BPE)
    is_byte_level = b'"ByteLevel"' in model.files[TOKENIZER]
    named = settings.get("tokenizer_class") or model.read_json(CONFIG).get("tokenizer_class")
    if not named:
        # transformers assumes GPT-2's class for any GPT-2, though it can only serve GPT-2's kind of
        # vocabulary. With another kind it drops characters, so there tokenizer.json is followed.
        is_gpt2 = model.model_type == "gpt2" and is_bpe and is_byte_level
        return "GPT2Tokenizer" if is_gpt2 else "TokenizersBackend"
    kind = checks.choice(model, "tokenizer_class", str(named).removesuffix("Fast"), CLASSES)
    if kind == "LlamaTokenizer" and is_byte_level:  # a wrong label that transformers corrects too
        return "TokenizersBackend"
    if kind in ("GPT2Tokenizer", "LlamaTokenizer") and not is_bpe:
        got = f"is {named!r}, but {TOKENIZER} holds a {type(tokenizer.model).__name__} model"
        raise ValueError(error_message(model, "tokenizer_class", got, repr(GENERIC)))
    return kind


def _as_gpt2(stored: Any, settings: Mapping[str, Any]) -> Any:
    """Text is split into words, and each of their bytes is a character of the vocabulary."""
    from tokenizers import decoders, pre_tokenizers

    tokenizer = _bare_bpe(stored)
    adds_space = bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _as_llama(stored: Any, settings: Mapping[str, Any]) -> Any:
    """A space is written "▁", and a character outside the vocabulary becomes a token per byte."""
    from tokenizers import decoders, pre_tokenizers

    tokenizer = _bare_bpe(stored, byte_fallback=True, fuse_unk=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") in (None, True):
        # A space goes before the text. The legacy way also puts one after each special token.
        scheme = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    else:
        scheme = "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _bare_bpe(stored: Any, **options: bool) -> Any:
    """Those two classes take only the vocabulary, the merges and the post-processor of the file."""
    from tokenizers import Tokenizer, models

    bpe = json.loads(stored.to_str())["model"]
    tokenizer = Tokenizer(models.BPE(bpe["vocab"], list(map(tuple, bpe["merges"])), **options))
    tokenizer.post_processor = stored.post_processor
    return tokenizer


# Added tokens, which are found in the text before the rest of it is split


def _special_tokens(model: Pretrained, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, overruled by special_tokens_map.json if they are too old to list all tokens.

    The result has each token with a role under that role, and the others in a list under EXTRA.
    """
    merged = dict(settings)
    if ADDITIONAL in merged and not merged.get(EXTRA):
        merged[EXTRA] = merged.pop(ADDITIONAL)
    # A model may have roles of its own, such as image_token. They get their ids after the others.
    texts = [name for name, value in merged.items() if isinstance(value, str)]
    own = {
        name: merged.pop(name) for name in texts if name.endswith("_token") and name not in ROLES
    }
    if isinstance(merged.get(EXTRA), dict):
        own |= merged.pop(EXTRA)
    own = own or _of_type(dict, merged, "model_specific_special_tokens")

    older = {} if "added_tokens_decoder" in settings else model.read_json(SPECIAL_TOKENS)
    roles = [name for name, value in older.items() if _names_a_token(name, value)]
    check_settings(SPECIAL_TOKENS, older, {EXTRA, ADDITIONAL, *roles}, fixed={})
    if isinstance(older.get(EXTRA), dict):
        own = own | older.pop(EXTRA)
    elif EXTRA in older:
        older[EXTRA] = _of_type(list, merged, EXTRA) + _of_type(list, older, EXTRA)
    if unknown := [name for name in own if not name.endswith("_token")]:
        got = f"has the role {reprlib.repr(unknown[0])}"
        raise ValueError(error_message(model, EXTRA, got, "a name that ends in _token"))
    merged |= older | own
    merged[EXTRA] = _of_type(list, merged, EXTRA if EXTRA in merged else ADDITIONAL)
    return merged


def _numbered_tokens(model: Pretrained, stored: Any, settings: Mapping[str, Any]) -> dict[int, Any]:
    """The added tokens to which the files give an id."""
    if "added_tokens_decoder" in settings:
        listed = _of_type(dict, settings, "added_tokens_decoder")
        if not all(map(str.isdecimal, listed)):
            raise ValueError(f"{TOKENIZER_CONFIG}: the keys of added_tokens_decoder must be ids")
        return {int(id_): _token("added_tokens_decoder", token) for id_, token in listed.items()}

    merged = _special_tokens(model, settings)
    map_file = model.read_json(SPECIAL_TOKENS)
    special = [_content(map_file[role]) if role in map_file else merged.get(role) for role in ROLES]
    if settings.get(EXTRA) or settings.get(ADDITIONAL) or EXTRA in map_file:
        special += merged[EXTRA]
    older = {}
    for text, id_ in model.read_json(ADDED_TOKENS).items():
        checks.integer(model, f"the id of {reprlib.repr(text)} in {ADDED_TOKENS}", id_)
        flags = {"special": text in special, "normalized": text not in special}
        older[id_] = _token(ADDED_TOKENS, {"content": text, **flags})
    return older | stored.get_added_tokens_decoder()


def _add_tokens(tokenizer: Any, numbered: Mapping[int, Any], settings: Mapping[str, Any]) -> None:
    """First the tokens that have an id, and then any special token that is still missing."""
    roles = [name for name in (*ROLES, *settings) if _names_a_token(name, settings.get(name))]
    named = [_token(name, settings[name], special=True) for name in roles]
    # A token that is given as an object says for itself whether it is special.
    unnamed = [_token(EXTRA, token, special=isinstance(token, str)) for token in settings[EXTRA]]

    new = [numbered[id_] for id_ in sorted(numbered)]
    has_a_role = {token.content for token in named}
    for token in new + unnamed:
        if token.content in has_a_role:
            token.special = True
    tokenizer.add_tokens(new)
    for id_, token in numbered.items():
        if (found := tokenizer.token_to_id(token.content)) != id_:
            raise ValueError(
                f"the tokenizer's files give the added token {reprlib.repr(token.content)} the id "
                f"{id_}, but its place in the vocabulary is {found}"
            )
    contents = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in named + unnamed if token.content not in contents])


def _token(name: str, value: Any, special: bool = False) -> Any:
    """A file gives a token as its text, or as an object with the text and how it is matched."""
    from tokenizers import AddedToken

    given = dict(value) if isinstance(value, dict) else {"content": value}
    given.pop("__type", None)
    content = given.pop("content", None)
    flags = names("single_word lstrip rstrip normalized special")
    has_flags = all(key in flags and isinstance(flag, bool) for key, flag in given.items())
    if not isinstance(content, str) or not has_flags:
        raise ValueError(f"{name} holds {reprlib.repr(value)}; expected a token")
    return AddedToken(content, **given | ({"special": True} if special else {}))


def _names_a_token(name: str, value: Any) -> bool:
    """It is true of bos_token and the like, but not of a flag such as add_bos_token."""
    return name.endswith("_token") and not isinstance(value, bool | None)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _of_type(kind: type, settings: Mapping[str, Any], name: str) -> Any:
    """A setting that is a list or a dict. If it is missing or null, an empty one."""
    if not isinstance(value := settings.get(name) or kind(), kind):
        raise ValueError(f"{name} is {reprlib.repr(value)}; expected a {kind.__name__}")
    return value
