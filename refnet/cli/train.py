from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from refnet import training
from refnet._util.progress import progress_bar
from refnet.cli.outputs import check_figure_path, write_figure
from refnet.cli.terminal import (
    DEFAULT_DTYPE,
    Backend,
    Dtype,
    KernelsOption,
    fail,
    start_executor,
    usable_kernels,
)
from refnet.cuda.runtime.choice import describe_run


def train(
    backend: Annotated[Backend, typer.Option(help="Where to train.")] = Backend.both,
    plot: Annotated[
        Path,
        typer.Option(metavar="FILE", dir_okay=False, help="Where to draw losses and gradients."),
    ] = Path("training.png"),
    dtype: Annotated[Dtype, typer.Option(help="How the arrays are stored.")] = DEFAULT_DTYPE,
    kernels: KernelsOption = None,
) -> None:
    """Train a gated residual network on handwritten digits, the same way on each back end."""
    check_figure_path(plot)
    if kernels and backend == Backend.cpu:
        fail("--kernels needs the cuda back end, and --backend is cpu")
    runs: dict[str, tuple[str, str | None]] = {}  # the device and the kernels, by the run's name
    job = training.FULL_JOB
    if backend != Backend.cuda:
        runs["cpu"] = "cpu", None
    if backend != Backend.cpu:
        executor, chosen = start_executor(), usable_kernels(kernels)
        runs[f"cuda ({executor.name})"] = "cuda", chosen
        typer.echo(f"The cuda back end: {describe_run(chosen)}.")
        if not executor.compiles:
            job = training.SMALL_JOB
            typer.echo("The simulator is slow, so this is a smaller job, with a lower accuracy.")
    job = replace(job, dtype=str(dtype))
    typer.echo(f"A GRN of width {job.width}: {job.steps} steps of {job.batch_size} digits.")

    histories = {}
    with progress_bar() as progress:
        for name, (device, its_kernels) in runs.items():
            task = progress.add_task(name, total=job.steps)
            after_step = partial(progress.advance, task)
            histories[name] = training.train(job, device, after_step, its_kernels)

    for name, history in histories.items():
        typer.echo(
            f"{name}: held-out accuracy {history.correct / history.tested:.1%} "
            f"({history.correct} of {history.tested}), last loss {history.losses[-1]:.6f}"
        )
    if len(histories) == 2:
        gaps = np.diff([history.losses for history in histories.values()], axis=0)
        typer.echo(f"largest gap between the losses: {np.abs(gaps).max():.1e}")
    write_figure(plot, _draw(histories))


def _draw(histories: dict[str, training.History]) -> Any:
    from matplotlib.figure import Figure

    from refnet import plot

    figure = Figure(figsize=(11, 3.8), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.loss_curves({name: history.losses for name, history in histories.items()}, left)
    plot.gradient_norms(
        {name: history.gradient_norms for name, history in histories.items()}, right
    )
    return figure
