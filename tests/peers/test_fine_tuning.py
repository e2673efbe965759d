"""examples/fine_tune.py on a small random model, and AdamW on distilgpt2 beside PyTorch."""

import codecs
import re
import runpy

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import refnet
from tests.helpers import ROOT, python
from tests.peers.conftest import peer

SCRIPT = ROOT / "examples" / "fine_tune.py"
TEXT = "one two three four five six séven\n" * 30

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """A GPT-2 with a token for each word of the text, and for the newline."""
    tokenizers, folder = peer("tokenizers"), tmp_path_factory.mktemp("model")
    vocabulary = {word: i for i, word in enumerate(["?", "\n", *sorted(set(TEXT.split()))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words = tokenizers.Regex("[^ \n]+|\n")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(words, "removed", invert=True)
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    refnet.GPT2(vocab_size=len(vocabulary), **sizes, seed=0).save_pretrained(folder)
    tokenizer.add_special_tokens(["<pad>"])  # for which the model has no embedding
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


@pytest.fixture
def fine_tune(small_model, tmp_path, monkeypatch):
    """Runs the script in an empty folder, on a file with the given bytes."""
    app = typer.Typer()
    app.command()(runpy.run_path(str(SCRIPT))["main"])
    monkeypatch.chdir(tmp_path)

    def run(contents, *options):
        (tmp_path / "text.txt").write_bytes(contents)
        defaults = ["text.txt", "--model", str(small_model), "--steps", "3"]
        return CliRunner().invoke(app, [*defaults, *options], catch_exceptions=False)

    return run


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_transformers_opens_a_model_that_has_learnt_the_text(small_model, tmp_path):
    transformers, text, output = peer("transformers"), tmp_path / "text.txt", tmp_path / "a" / "b"
    text.write_text(TEXT, "utf-8")
    options = ["--model", small_model, "--output", output, "--steps", 41, "--lr", 0.02]
    done = python(SCRIPT, text, *options)
    assert done.returncode == 0, done.stderr
    assert "216 tokens to train on, and 24 held out" in done.stdout
    assert done.stderr == ""  # The progress bar is drawn only on a terminal.
    before, after = map(float, re.search(r"from (\S+) to (\S+)\.", done.stdout).groups())
    assert before == pytest.approx(np.log(9), abs=0.2)  # a guess among the nine tokens
    assert after < 0.3
    assert (output / "loss.png").read_bytes().startswith(b"\x89PNG")

    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    model = transformers.AutoModelForCausalLM.from_pretrained(output)
    (ids,) = model.generate(tokenizer("two three", return_tensors="pt").input_ids, max_new_tokens=4)
    assert tokenizer.decode(ids) == "two three four five six séven"


def test_only_the_text_and_the_seed_decide_the_weights(fine_tune, tmp_path):
    fine_tune(TEXT.encode(), "--output", "plain")
    fine_tune(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(), "--output", "windows")
    fine_tune(TEXT.encode(), "--output", "other", "--seed", "1")
    assert weights(tmp_path / "windows") == weights(tmp_path / "plain")
    assert weights(tmp_path / "other") != weights(tmp_path / "plain")


def test_the_shortest_text(fine_tune):
    done = fine_tune(b"one two " * 10)
    assert (done.exit_code, "18 tokens to train on, and 2 held out" in done.output) == (0, True)


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (b"", [], "'text.txt' has no text in it"),
        (codecs.BOM_UTF8 + b" \r\n", [], "'text.txt' has no text in it"),
        (b"one " * 19, [], "it needs 20 tokens, and has 19"),
        (b"one " * 2_500_001, [], "more than 10,000,000 characters"),
        (f"<pad> {TEXT}".encode(), [], "the token '<pad>', which is beyond the model's vocabulary"),
        (TEXT.encode("cp1252"), [], "'text.txt' is not UTF-8"),
        (TEXT.encode("utf-16"), [], "'text.txt' is not UTF-8"),
        ("one two".encode("utf-16-le"), [], "'text.txt' is not UTF-8"),
        (TEXT.encode(), ["--model", "."], "has no config.json"),
        (TEXT.encode(), ["--lr", "nan"], "lr is nan"),
        (TEXT.encode(), ["--output", "text.txt"], "'text.txt' already exists"),
        (TEXT.encode(), ["--output", "."], "'.' already exists"),
        (TEXT.encode(), ["--output", "text.txt/model"], "text.txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_changes_nothing(
    fine_tune, contents, options, message, tmp_path
):
    done = fine_tune(contents, *options)
    (line,) = done.output.splitlines()
    assert (done.exit_code, message in line) == (2, True), line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [contents]


@pytest.mark.parametrize("steps", ["1", "5"])
def test_a_run_that_diverges_saves_nothing(fine_tune, steps, tmp_path):
    done = fine_tune(TEXT.encode(), "--lr", "1e30", "--steps", steps)
    assert (done.exit_code, "try a smaller --lr" in done.output) == (2, True)
    assert list((tmp_path / "fine-tuned").iterdir()) == []


def test_an_interrupted_run_saves_the_steps_that_it_took(fine_tune, tmp_path, monkeypatch):
    fine_tune(TEXT.encode(), "--steps", "2", "--output", "two")
    clip, calls = refnet.clip_by_global_norm, []

    def interrupt_the_third(grads, max_norm):
        calls.append(max_norm)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return clip(grads, max_norm)

    monkeypatch.setattr(refnet, "clip_by_global_norm", interrupt_the_third)
    assert "Stopped after 2 steps" in fine_tune(TEXT.encode(), "--steps", "50").output
    assert weights(tmp_path / "fine-tuned") == weights(tmp_path / "two")


@pytest.mark.exhaustive
def test_ten_adamw_steps_on_distilgpt2_give_pytorchs_losses(torch):
    """Without dropout, whose masks differ. The decay is large enough to show in the losses."""
    name, options = "distilbert/distilgpt2", {"lr": 1e-4, "weight_decay": 5.0}
    ours, cross_entropy = refnet.load_pretrained(name), refnet.SoftmaxCrossEntropy()
    theirs = peer("transformers").AutoModelForCausalLM.from_pretrained(name).eval()
    our_optimizer = refnet.AdamW(ours, **options)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), **options, fused=True)
    text = "A kernel reads each row once, keeps it in registers, and then writes the result back."
    tokens = ours.tokenizer.encode(text).ids

    losses, expected = [], []
    for step in range(10):
        ids = np.array([tokens[step : step + 8]])
        logits, cache = ours.forward(ids[:, :-1])
        loss, loss_cache = cross_entropy.forward(logits, ids[:, 1:])
        (dlogits, _), _ = cross_entropy.backward(1.0, loss_cache)
        our_optimizer.step(ours.backward(dlogits, cache)[1])
        losses.append(float(loss))

        their_optimizer.zero_grad()
        loss = theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss
        loss.backward()
        their_optimizer.step()
        expected.append(loss.item())

    print(f"largest gap: {np.abs(np.subtract(losses, expected)).max():.1e}, in {expected}")
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)
