from enum import StrEnum
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from refnet import training
from refnet._files import write_atomically
from refnet.cli.terminal import fail, progress_bar, start_executor


class Backends(StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    both = "both"


def train(
    backend: Annotated[Backends, typer.Option(help="Where to train.")] = Backends.both,
    plot: Annotated[
        Path,
        typer.Option(metavar="FILE", dir_okay=False, help="Where to draw losses and gradients."),
    ] = Path("training.png"),
) -> None:
    """Train a gated residual network on handwritten digits, the same way on each back end."""
    image_format = _image_format(plot)
    runs = {}
    job = training.FULL_JOB
    if backend != Backends.cuda:
        runs["cpu"] = "cpu"
    if backend != Backends.cpu:
        executor = start_executor()
        runs[f"cuda ({executor})"] = "cuda"
        if executor == "simulator":
            job = training.SMALL_JOB
            typer.echo("The simulator is slow, so this is a smaller job, with a lower accuracy.")
    typer.echo(f"A GRN of width {job.width}: {job.steps} steps of {job.batch_size} digits.")

    histories = {}
    with progress_bar() as progress:
        for name, device in runs.items():
            task = progress.add_task(name, total=job.steps)
            histories[name] = training.train(job, device, partial(progress.advance, task))

    for name, history in histories.items():
        typer.echo(
            f"{name}: held-out accuracy {history.correct / history.tested:.1%} "
            f"({history.correct} of {history.tested}), last loss {history.losses[-1]:.6f}"
        )
    if len(histories) == 2:
        gaps = np.diff([history.losses for history in histories.values()], axis=0)
        typer.echo(f"largest gap between the losses: {np.abs(gaps).max():.1e}")
    try:
        write_atomically(plot, _draw(histories, image_format))
    except OSError as error:
        fail(f"cannot write the plot: {error}")
    typer.echo(f"plot: {plot}")


def _image_format(path: Path) -> str:
    """Asked before training, so that a slip in the name does not cost the run."""
    if not path.parent.is_dir():
        fail(f"--plot: there is no folder {str(path.parent)!r}")
    suffix = path.suffix.lower().removeprefix(".") or "png"
    if suffix not in ("png", "pdf", "svg", "jpg", "jpeg"):
        fail(f"--plot: {path.name!r} should end in .png, .pdf, .svg or .jpg")
    return suffix


def _draw(histories: dict[str, training.History], image_format: str) -> bytes:
    from matplotlib.figure import Figure

    from refnet import plot

    figure = Figure(figsize=(11, 3.8), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.loss_curves({name: history.losses for name, history in histories.items()}, left)
    plot.gradient_norms(
        {name: history.gradient_norms for name, history in histories.items()}, right
    )
    image = BytesIO()
    figure.savefig(image, format=image_format)
    return image.getvalue()
