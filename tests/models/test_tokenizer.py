"""A checkpoint's tokenizer: its ids beside transformers', what is refused, and how it is saved."""

import copy
import pickle

import pytest

from refnet import load_pretrained
from tests.models.small import IDS, contents, edit_config, small, write_json
from tests.models.small_tokenizers import byte_fallback, byte_level
from tests.peers.conftest import peer

TEXTS = [" a", "a", "ab  1 . é茶", "a <x> a<x>b <y> <z>", "<s>a</s> a<s> a", "a <|endoftext|> b"]
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
LLAMA, GENERIC = (
    {"tokenizer_class": "LlamaTokenizer"},
    {"tokenizer_class": "PreTrainedTokenizerFast"},
)
STRIPPING = {"content": "<x>", "lstrip": True, "rstrip": True, "normalized": False}
END = {"content": "<|endoftext|>", "special": True}

CASES = [
    ("gpt2", {}),
    ("gpt2", {CONFIG: {"add_prefix_space": True}}),
    ("gpt2", {CONFIG: {"add_prefix_space": True, **GENERIC}}),
    ("gpt2", {CONFIG: {"add_bos_token": True, "clean_up_tokenization_spaces": True}}),
    ("gpt2", {CONFIG: {"additional_special_tokens": ["<y>", "<x>"]}}),
    ("gpt2", {CONFIG: {"extra_special_tokens": ["<x>"], "pad_token": "<z>", "eos_token": "<y>"}}),
    ("gpt2", {CONFIG: {"extra_special_tokens": {"image_token": "<x>"}, "audio_token": "<y>"}}),
    ("gpt2", {CONFIG: {"mask_token": {"__type": "AddedToken", **STRIPPING}}}),
    ("gpt2", {CONFIG: {"split_special_tokens": True}}),
    (
        "gpt2",
        {CONFIG: {"added_tokens_decoder": {"258": END, "259": STRIPPING}}, ADDED: {"<y>": 259}},
    ),
    ("gpt2", {CONFIG: {"pad_token": "<y>"}, MAP: {"pad_token": STRIPPING}}),
    ("gpt2", {MAP: {"additional_special_tokens": ["<z>"]}, ADDED: {"<y>": 260, "<x>": 259}}),
    ("gpt2", {MAP: {"pad_token": "<x>"}, ADDED: {"<x>": 259}}),
    ("gpt2", {CONFIG: LLAMA}),
    ("llama", {}),
    ("llama", {CONFIG: GENERIC | {"additional_special_tokens": ["<x>"]}}),
    ("llama", {CONFIG: LLAMA}),
    ("llama", {CONFIG: {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}}),
    ("llama", {CONFIG: LLAMA | {"legacy": False, "additional_special_tokens": ["<x>"]}}),
    ("llama", {CONFIG: LLAMA | {"legacy": True, "add_prefix_space": False}}),
    ("llama", {CONFIG: LLAMA | {"add_bos_token": False, "add_eos_token": True}}),
]


def write_model(folder, family="gpt2", files=None):
    small(family).save_pretrained(folder)
    kind, space = (byte_level, "Ġ") if family == "gpt2" else (byte_fallback, "▁")
    kind([(space, "a"), (space, space)]).save(str(folder / "tokenizer.json"))
    for name, settings in (files or {}).items():
        write_json(folder / name, settings)
    return folder


def assert_as_transformers(tokenizer, folder):
    theirs = peer("transformers").AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert tokenizer.encode(text).ids == ids, text
        assert tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.thorough  # Importing transformers alone takes seconds.
@pytest.mark.parametrize(("family", "files"), CASES, ids=str)
def test_ids_and_text_are_those_of_transformers_and_a_change_is_saved(family, files, tmp_path):
    model = load_pretrained(write_model(tmp_path, family, files))
    assert_as_transformers(model.tokenizer, tmp_path)

    model.tokenizer.add_tokens(["茶"])
    model.save_pretrained(tmp_path)
    assert_as_transformers(model.tokenizer, tmp_path)
    assert_as_transformers(load_pretrained(tmp_path).tokenizer, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "files"), CASES[4:9] + CASES[-4:], ids=str)
def test_a_tokenizer_that_transformers_saved(family, files, tmp_path):
    theirs = peer("transformers").AutoTokenizer.from_pretrained(
        write_model(tmp_path, family, files)
    )
    theirs.add_eos_token = True
    theirs.save_pretrained(tmp_path)
    assert_as_transformers(load_pretrained(tmp_path).tokenizer, tmp_path)


def test_the_class_may_be_named_in_config_json(tmp_path):
    edit_config(write_model(tmp_path, "llama"), **LLAMA)
    assert load_pretrained(tmp_path).tokenizer.encode(" a").tokens == ["<s>", "▁a"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({CONFIG: {"tokenizer_class": "BertTokenizer"}}, "tokenizer_class is 'BertTokenizer'"),
        ({CONFIG: {"auto_map": {"AutoTokenizer": ["own.Own", None]}}}, "the setting 'auto_map'"),
        ({CONFIG: {"fast_tokenizer_files": ["tokenizer.4.json"]}}, "'fast_tokenizer_files'"),
        ({CONFIG: {"do_lower_case": True}}, "do_lower_case is True; expected False"),
        ({CONFIG: {"add_prefix_space": "no"}}, "add_prefix_space in tokenizer_config.json is 'no'"),
        ({CONFIG: {"additional_special_tokens": "<x>"}}, "is '<x>'; expected a list"),
        ({CONFIG: {"pad_token": 7}}, "pad_token holds 7; expected a token"),
        ({CONFIG: {"added_tokens_decoder": {"last": END}}}, "added_tokens_decoder must be ids"),
        ({MAP: {"add_prefix_space": True}}, "special_tokens_map.json: refnet does not implement"),
        ({ADDED: {"<x>": 300}}, "'<x>' the id 300, but its place in the vocabulary is 259"),
        ({ADDED: {"<x>": "1"}}, "the id of '<x>' in added_tokens.json is '1'"),
        ({CONFIG: []}, "tokenizer_config.json holds a list"),
    ],
)
def test_what_cannot_be_followed_stops_the_tokenizer_but_not_the_model(files, message, tmp_path):
    model = load_pretrained(write_model(tmp_path, files=files))
    assert model.generate(IDS, 1).shape == (2, 8)
    with pytest.raises((TypeError, ValueError)) as raised:
        _ = model.tokenizer
    assert message in str(raised.value)

    model.tokenizer = byte_level()
    model.save_pretrained(tmp_path)
    assert load_pretrained(tmp_path).tokenizer.encode(" a").ids == list(b" a")


@pytest.mark.parametrize("settings", [{"clean_up_tokenization_spaces": True}, LLAMA])
def test_what_only_bpe_can_follow(settings, tmp_path):
    tokenizers = peer("tokenizers")
    write_model(tmp_path, files={CONFIG: settings})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    words.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ValueError, match=f"{next(iter(settings))} is"):
        _ = load_pretrained(tmp_path).tokenizer


def test_a_tokenizer_that_was_only_used_keeps_its_files(tmp_path):
    files = {CONFIG: LLAMA, MAP: {"pad_token": "<x>"}, "vocab.json": {"a": 0}}
    before = contents(write_model(tmp_path, "llama", files))
    model = load_pretrained(tmp_path)
    model.tokenizer.encode("a")
    model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_added_tokens_are_saved_with_the_chat_template_and_the_roles(tmp_path):
    settings = {"chat_template": "{{ messages }}", "added_tokens_decoder": {"258": END}}
    model = load_pretrained(write_model(tmp_path, files={CONFIG: settings, "vocab.json": {}}))
    model.tokenizer.add_tokens(["<x>"])
    model.tokenizer.add_special_tokens(["<y>"])
    model.astype("float16").save_pretrained(tmp_path)

    saved = load_pretrained(tmp_path)
    assert saved.tokenizer.encode("<y><x>").ids == [260, 259]
    assert saved.tokenizer.decode([260, 259]) == "<x>"
    assert saved.read_json(CONFIG)["chat_template"] == "{{ messages }}"
    assert saved.read_json(CONFIG)["eos_token"] == "<|endoftext|>"
    assert "vocab.json" not in saved.files


def test_an_assigned_tokenizer_takes_nothing_from_the_old_one(tmp_path):
    files = {CONFIG: {"add_prefix_space": True, "pad_token": "<x>"}, ADDED: {"<y>": 259}}
    model = load_pretrained(write_model(tmp_path, files=files))
    model.tokenizer = byte_fallback()
    model.save_pretrained(tmp_path)
    assert load_pretrained(tmp_path).tokenizer.to_str() == byte_fallback().to_str()


def test_a_tokenizer_from_transformers_is_saved_with_its_roles(tmp_path):
    auto = peer("transformers").AutoTokenizer
    theirs = auto.from_pretrained(write_model(tmp_path), padding=True, truncation=True)
    theirs.save_pretrained(tmp_path)  # This writes those two options into tokenizer_config.json.
    assert load_pretrained(tmp_path).tokenizer.encode("a b").ids == theirs.encode("a b")

    model = small("gpt2")
    model.tokenizer = theirs
    model.save_pretrained(tmp_path / "new")
    assert auto.from_pretrained(tmp_path / "new").eos_token == "<|endoftext|>"


def test_a_copy_of_the_model_still_splits_special_tokens(tmp_path):
    model = load_pretrained(write_model(tmp_path, files={CONFIG: {"split_special_tokens": True}}))
    assert model.tokenizer.encode("<|endoftext|>").ids == list(b"<|endoftext|>")
    for twin in (model.astype("float16"), copy.copy(model), pickle.loads(pickle.dumps(model))):
        assert twin.tokenizer.encode("<|endoftext|>").ids == list(b"<|endoftext|>")


def test_something_else_in_place_of_a_tokenizer_is_refused_before_a_file_changes(tmp_path):
    before, model = contents(write_model(tmp_path)), small("llama")
    model.tokenizer = str.split
    with pytest.raises(TypeError, match=r"expected a tokenizers\.Tokenizer"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before
