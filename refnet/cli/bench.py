import json
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from refnet._util.progress import with_progress_bar
from refnet._util.tables import Table
from refnet.benchmark.measure import Measurement, WrongResultError, measure
from refnet.benchmark.timers import DeviceTimer, Timer
from refnet.benchmark.workloads import SUITE, check_workload, sweep
from refnet.cli.outputs import check_figure_path, check_path, write, write_figure
from refnet.cli.terminal import (
    DEFAULT_DTYPE,
    Backend,
    Dtype,
    KernelsOrBothOption,
    choose_layers,
    each_of_the_kernels,
    fail,
    parse_shape,
    start_executor,
)


def bench(
    layers: Annotated[
        list[str] | None, typer.Argument(metavar="[LAYER]...", help="Registry names; all if none.")
    ] = None,
    backend: Annotated[Backend, typer.Option(help="What to time.")] = Backend.both,
    shape: Annotated[
        list[str] | None, typer.Option(help="ROWS,COLS in place of the sweep; may be repeated.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False)] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", dir_okay=False)
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="How the arrays are stored.")] = DEFAULT_DTYPE,
    kernels: KernelsOrBothOption = None,
) -> None:
    """Check and time each layer, forward and backward, beside the peers installed."""
    layers = choose_layers(layers, (name for name, _ in SUITE.values()))
    shapes = [parse_shape(text) for text in shape or ()]
    if any(len(sizes) != 2 for sizes in shapes):
        fail("--shape should have two sizes, such as 4096,1024")
    labels = [label for name in dict.fromkeys(layers) for label in SUITE if SUITE[label][0] == name]
    try:
        for label, sizes in product(labels, shapes):
            name, options = SUITE[label]
            check_workload(name, sizes, options)
    except ValueError as error:
        fail(str(error))
    if kernels and backend == Backend.cpu:
        fail("--kernels is for the cuda back end, and --backend is cpu")
    if plot:
        check_figure_path(plot)
    if json_file:
        check_path(json_file)

    timers = [] if backend == Backend.cuda else [Timer()]
    if backend != Backend.cpu:
        executor, chosen = start_executor(), each_of_the_kernels(kernels)
        if not executor.compiles:
            fail("the simulator cannot time kernels; choose another executor, or --backend cpu")
        timers += [DeviceTimer(executor, name) for name in chosen]
    runs = []
    for timer in timers:
        jobs = [
            (label, sizes)
            for label in labels
            for sizes in shapes or sweep(label, timer, str(dtype), timer.kernels)
        ]
        try:
            tracked = with_progress_bar(jobs, timer.place)
            measurements = [m for job in tracked for m in measure(*job, timer, str(dtype))]
        except WrongResultError as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None
        typer.echo(f"{_table(timer, measurements)}\n")
        runs.append((timer, measurements))

    if json_file:
        report = [
            {"executor": t.place, "kernels": t.kernels, "compiler": t.compiler}
            | {"hardware": t.hardware, "copy_bytes_per_second": t.copy_bandwidth}
            | {"measurements": list(map(asdict, measurements))}
            for t, measurements in runs
        ]
        write(json_file, f"{json.dumps(report, indent=1)}\n".encode())
    if plot:
        write_figure(plot, _draw(runs))


def _title(timer: Timer, measurements: list[Measurement]) -> str:
    return f"{measurements[0].dtype}, {timer.description}"


def _table(timer: Timer, measurements: list[Measurement]) -> Table:
    peers = list(dict.fromkeys(peer for m in measurements for peer in m.peers))
    on_cpu = timer.place == "cpu"
    rows = []
    for m in measurements:
        own = [f"{m.refnet.call_seconds * 1e3:.3f}"]
        if on_cpu:
            own.append(f"{m.peak_memory:.1f}×")
        else:
            own += [f"{m.refnet.kernel_seconds * 1e3:.3f}", f"{m.bandwidth_share:.1%}"]
        ratios = [
            " / ".join(f"{r:.3g}" for r in m.speedups(peer)[: 1 if on_cpu else 2])
            if peer in m.peers
            else "-"
            for peer in peers
        ]
        rows.append((m.label, "×".join(map(str, m.shape)), m.direction, *own, *ratios))

    columns = ["peak memory"] if on_cpu else ["kernels ms", "of copy bandwidth"]
    notes = ["Under each peer: its time over refnet's, so above 1 refnet is faster."]
    if not on_cpu:
        notes.append("The first ratio is of whole calls, and the second of the kernels alone.")
    headings = ("layer", "shape", "pass", "call ms", *columns, *peers)
    return Table(
        _title(timer, measurements),
        headings,
        rows,
        notes if peers else ["No peer runs on this back end here."],
    )


def _draw(runs: list[tuple[Timer, list[Measurement]]]) -> Any:
    from matplotlib.figure import Figure

    rows = max(len(measurements) for _, measurements in runs)
    figure = Figure(figsize=(7.5 * len(runs), 1.6 + 0.2 * rows), layout="constrained")
    for ax, (timer, measurements) in zip(
        figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True
    ):
        ax.plot(
            [m.refnet.call_seconds * 1e3 for m in measurements],
            range(len(measurements)),
            "ko",
            label="refnet",
        )
        peers = dict.fromkeys(peer for m in measurements for peer in m.peers)
        for peer, marker in zip(peers, "x^+", strict=False):
            points = [
                (m.peers[peer].call_seconds * 1e3, y)
                for y, m in enumerate(measurements)
                if peer in m.peers
            ]
            ax.plot(*zip(*points, strict=True), marker, label=peer)
        names = [f"{m.label} {'×'.join(map(str, m.shape))} {m.direction}" for m in measurements]
        ax.set_yticks(range(len(names)), names, fontsize=8)
        ax.set(xscale="log", xlabel="milliseconds a call", ylim=(len(names), -1))
        ax.set_title(_title(timer, measurements), fontsize=9, wrap=True)
        ax.grid(alpha=0.25)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
