"""`refnet generate`, on models that recite a known text, with a token for each byte."""

import re
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from refnet.cli import app
from refnet.cuda import executor
from refnet.models.language_model import LanguageModel
from tests.helpers import command
from tests.models.small import edit_config, reciting
from tests.models.small_tokenizers import byte_fallback, byte_level

END = 256  # in the byte-level tokenizer
SPACE = 256  # in the one with byte fallback


@pytest.fixture
def saved(tmp_path):
    def save(text):
        model = reciting([*text.encode(), END, *b"never"], eos_token_id=END)
        model.tokenizer = byte_level()
        model.save_pretrained(tmp_path)
        return tmp_path

    return save


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ([], "Once upon a time\n"),
        (["--tokens", 5], "Once upon\n"),
        (["--tokens", 0], "Once\n"),
        (["--dtype", "bfloat16"], "Once upon a time\n"),
        (["--top-k", 1, "--seed", 0], "Once upon a time\n"),
        (["--temperature", 0.01], "Once upon a time\n"),
    ],
)
def test_the_prompt_is_continued(saved, options, shown):
    done = command("generate", saved("Once upon a time"), "Once", *options)
    assert (done.exit_code, done.stdout, done.stderr) == (0, shown, "")


def test_a_seed_samples_and_repeats(saved):
    folder = saved("Once upon a time")
    first, same, other = (command("generate", folder, "O", "--seed", s).stdout for s in (1, 1, 2))
    assert first == same != other


def test_each_character_is_shown_whole_and_before_the_next_token_is_computed(saved, monkeypatch):
    shown, forward = [], LanguageModel.forward

    def noting(*args, **options):
        shown.append(sys.stdout.buffer.getvalue().decode())
        return forward(*args, **options)

    monkeypatch.setattr(LanguageModel, "forward", noting)
    assert command("generate", saved("aé🙂b"), "a").stdout == "aé🙂b\n"
    assert shown == [*["a"] * 2, *["aé"] * 4, "aé🙂", "aé🙂b"]


def test_a_character_that_is_cut_off_is_marked(saved):
    assert command("generate", saved("a🙂"), "a", "--tokens", 2).stdout == "a\ufffd\n"


def test_a_prompt_that_ends_like_a_cut_off_character_is_shown_once(saved):
    assert command("generate", saved("a\ufffdbc"), "a\ufffd").stdout == "a\ufffdbc\n"


@pytest.mark.parametrize(
    ("new", "shown"),
    [
        ([SPACE, *"茶".encode(), SPACE, *"🍵".encode()], "a 茶 🍵"),
        ([*"é".encode(), 0xE8, SPACE, *"é".encode(), SPACE, *b"!"], "aé\ufffd é !"),
    ],
)
def test_byte_fallback_keeps_spaces_and_survives_an_invalid_byte(new, shown, tmp_path):
    tokenizer = byte_fallback()
    model = reciting([*tokenizer.encode("a").ids, *new], tokenizer.get_vocab_size())
    model.tokenizer = tokenizer
    model.save_pretrained(tmp_path)
    assert command("generate", tmp_path, "a").stdout == shown + "\n"


def test_markup_and_escape_codes_stay_text(saved):
    text = "\x1b[2J [b]:smile:[/b]\t\x1b]0;title\x07\n\r\x08\x9b\u202e"
    done = command("generate", saved(text), "\x1b[")
    assert done.stdout == "\\x1b[2J [b]:smile:[/b]\t\\x1b]0;title\\x07\n\\r\\x08\\x9b\\u202e\n"


def test_a_terminal_that_lacks_a_character(saved):
    done = CliRunner(charset="latin-1").invoke(app, ["generate", str(saved("aé語")), "a"])
    assert done.stdout == "aé\\u8a9e\n"


@pytest.mark.thorough(tokens=[0])
@pytest.mark.parametrize("tokens", [0, 2])
def test_cuda_names_its_executor_and_its_pace_first(saved, launches, tokens):
    done = command(
        "generate", saved("ab"), "a", "--backend", "cuda", "--tokens", tokens, "--kernels=plain"
    )
    pace = "" if executor() == "gpu" else r" That is slow: .* \d+ s a token"
    assert re.match(rf"Running on the {executor()}, plain kernels, .*\.{pace}", done.output)
    assert not any(".tuned." in kernel.py_func.__module__ for kernel, *_ in launches)
    assert (done.stdout, bool(launches)) == (("ab\n", True) if tokens else ("a\n", False))


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([""], {}, "the prompt is empty; give some text to continue"),
        (["\udcff"], {}, "the prompt is not valid"),
        (["a" * 9], {}, "the prompt has 9 tokens, and the model has only 8 positions"),
        (["a" * 8], {}, "the prompt has 8 tokens, and the model has only 8 positions"),
        (["a", "--tokens", 8], {}, "--tokens is 8, and the model's 8 positions leave room for 7"),
        (["a", "--kernels", "plain"], {}, "is for the cuda back end; add --backend cuda"),
        (["a", "--temperature", "inf"], {}, "temperature is inf"),
        (["a"], {"model_type": "\x1b[31m"}, r"model_type is '\x1b[31m'"),
        (["a"], {"n_layer": 2}, "the weights lack"),
        (["a"], {"num_beams": 2}, "num_beams is 2"),
    ],
)
def test_bad_input_gets_one_line(saved, arguments, settings, message):
    folder = saved("ab")
    edit_config(folder, **settings)
    done = command("generate", folder, *arguments)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_missing_tokenizer_or_extra_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    reciting([1, 2]).save_pretrained(tmp_path)
    for model, message in ((tmp_path, "no tokenizer.json"), ("some/model", "its models extra")):
        done = command("generate", model, "a")
        assert (done.exit_code, done.stderr.count("\n"), message in done.stderr) == (2, 1, True)


def test_logits_that_overflow_get_one_line(tmp_path):
    model = reciting(list(b"abcdefgh"))
    model.params["transformer.ln_f.weight"] = np.full(8, 6e4)
    model.tokenizer = byte_level()
    model.save_pretrained(tmp_path)
    done = command("generate", tmp_path, "a", "--dtype", "float16")
    assert (done.exit_code, done.stdout) == (2, "a\n")
    assert done.stderr.endswith("the dtype is too narrow for this model\n")
