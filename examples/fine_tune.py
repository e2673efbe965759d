"""Fine-tune distilgpt2, or another GPT-2 or Llama, on a text file.

    python examples/fine_tune.py TEXT_FILE [--output FOLDER] [--steps N]

It needs the `models` extra. docs/models.md explains the options.
"""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import refnet
from refnet._util.progress import progress_bar
from refnet.cli.outputs import write_figure
from refnet.cli.terminal import fail
from refnet.models.language_model import LanguageModel

MAX_CHARACTERS = 10_000_000  # The tokenizer takes the text in one piece, and much memory for it.
MIN_TOKENS = 20  # so that the held-out tenth has one token to read and one to predict
HELD_OUT_WINDOWS = 4
EVALUATIONS = 10
DIVERGED = "the training diverged, so nothing was saved; try a smaller --lr"

cross_entropy = refnet.SoftmaxCrossEntropy()


def main(
    text_file: Annotated[Path, typer.Argument(help="Plain text, in UTF-8.")],
    output: Annotated[Path, typer.Option(help="A new or empty folder.")] = Path("fine-tuned"),
    name: Annotated[
        str, typer.Option("--model", help="A hub name or a folder.")
    ] = "distilbert/distilgpt2",
    steps: Annotated[int, typer.Option(min=1, help="Of training.")] = 50,
    batch: Annotated[int, typer.Option(min=1, help="The windows of text in a step.")] = 2,
    context: Annotated[int, typer.Option(min=1, help="The most tokens in a window.")] = 128,
    lr: Annotated[float, typer.Option(help="AdamW's learning rate.")] = 5e-5,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="For the windows and dropout.")] = 0,
) -> None:
    """Train on the first nine tenths of a text, and measure the loss on the last tenth."""
    output = output.expanduser()
    try:  # Whatever can be wrong with the arguments shows here, before the training.
        text = read_text(text_file.expanduser())
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            fail(f"{str(output)!r} already exists; move it, or name another folder with --output")
        model = refnet.load_pretrained(name)
        if not isinstance(model, LanguageModel):
            fail(f"{name!r} is a {type(model).__name__}; expected a language model")
        optimizer = refnet.AdamW(model, lr=lr)
        training, held_out = split(encode(model, text))
        context = min(context, model.max_positions)
        held_out_losses = {0: evaluate(model, held_out, context)}
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()  # It fails if the folder is read-only.
    except (ImportError, OSError, TypeError, ValueError) as error:
        fail(str(error))
    print(f"{len(training):,} tokens to train on, and {len(held_out):,} held out.")

    losses, batches = [], random_batches(training, batch, context, seed)
    try:
        with progress_bar() as bar:
            task = bar.add_task("training", total=steps)
            for step in range(1, steps + 1):
                dropout_seed = refnet.child_seed(seed, step)
                losses.append(train_step(model, optimizer, next(batches), dropout_seed))
                if step % math.ceil(steps / EVALUATIONS) == 0:
                    held_out_losses[step] = evaluate(model, held_out, context)
                bar.update(task, advance=1, description=f"loss {losses[-1]:.2f}")
    except MemoryError:
        fail("out of memory; try a smaller --batch or --context")
    except KeyboardInterrupt:
        print(f"Stopped after {len(losses)} steps. Saving the model as it is.")
    if len(losses) not in held_out_losses:
        held_out_losses[len(losses)] = evaluate(model, held_out, context)
    before, after = held_out_losses[0], held_out_losses[len(losses)]
    if not math.isfinite(after):
        fail(DIVERGED)

    try:
        model.save_pretrained(output)
    except OSError as error:
        fail(str(error))
    write_figure(output / "loss.png", draw(losses, held_out_losses))
    print(f"The held-out loss went from {before:.3f} to {after:.3f}.")
    print(f"The model and its tokenizer are in {str(output)!r}.")


def read_text(path: Path) -> str:
    """Without a byte order mark, and with every kind of line ending as one newline."""
    not_utf_8 = f"{str(path)!r} is not UTF-8 text; save it as plain text with that encoding"
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        fail(not_utf_8)
    if "\0" in text:  # UTF-16 may decode as UTF-8, with a zero beside each letter.
        fail(not_utf_8)
    if not text.strip():
        fail(f"{str(path)!r} has no text in it")
    if len(text) > MAX_CHARACTERS:
        fail(f"{str(path)!r} has more than {MAX_CHARACTERS:,} characters; use a part of it")
    return text


def encode(model: LanguageModel, text: str) -> np.ndarray:
    """A tokenizer may have gained special tokens for which the model has no embedding."""
    tokens = np.array(model.tokenizer.encode(text).ids)
    if (largest := int(tokens.max(initial=0))) >= model.config.vocab_size:
        token = model.tokenizer.id_to_token(largest)
        fail(f"the text has the token {token!r}, which is beyond the model's vocabulary")
    return tokens


def split(tokens: np.ndarray) -> list[np.ndarray]:
    """The tokens to train on, and the last tenth, which is held out."""
    if len(tokens) < MIN_TOKENS:
        fail(f"the text is too short: it needs {MIN_TOKENS} tokens, and has {len(tokens)}")
    return np.split(tokens, [-(len(tokens) // 10)])


def all_windows(tokens: np.ndarray, context: int) -> np.ndarray:
    """A row for each start. It has one token more than the model reads, to be the last target."""
    return np.lib.stride_tricks.sliding_window_view(tokens, min(context + 1, len(tokens)))


def random_batches(tokens: np.ndarray, batch: int, context: int, seed: int) -> Iterator[np.ndarray]:
    windows, rng = all_windows(tokens, context), np.random.default_rng(seed)
    while True:
        yield windows[rng.integers(len(windows), size=batch)]


def train_step(
    model: LanguageModel, optimizer: refnet.AdamW, windows: np.ndarray, seed: int
) -> float:
    """The target at each position is the next token. It returns the loss before the update."""
    logits, cache = model.forward(windows[:, :-1], train=True, seed=seed)
    loss, loss_cache = cross_entropy.forward(logits, windows[:, 1:])
    (dlogits, _), _ = cross_entropy.backward(1.0, loss_cache)
    _, grads = model.backward(dlogits, cache)
    grads, norm = refnet.clip_by_global_norm(grads, max_norm=1.0)
    if not math.isfinite(norm):
        fail(DIVERGED)
    optimizer.step(grads)
    return float(loss)


def evaluate(model: LanguageModel, tokens: np.ndarray, context: int) -> float:
    """The loss without dropout, on the same few windows each time."""
    windows = all_windows(tokens, context)[::context][:HELD_OUT_WINDOWS]
    return float(cross_entropy(model(windows[:, :-1]), windows[:, 1:]))


def draw(losses: list[float], held_out_losses: dict[int, float]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    ax = figure.subplots()
    ax.plot(losses, ".-", alpha=0.6, label="training batch, with dropout")
    ax.plot(list(held_out_losses), list(held_out_losses.values()), "ks-", label="held-out text")
    ax.set(title="Fine-tuning", xlabel="steps taken", ylabel="loss, nats per token")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(alpha=0.25)
    ax.legend()
    return figure


if __name__ == "__main__":
    typer.run(main)
