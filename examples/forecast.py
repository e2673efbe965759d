"""Forecast a day of Victoria's electricity demand with the Temporal Fusion Transformer.

    python examples/forecast.py [--steps N] [--seed N] [--plot FILE]

It needs the `tutorials` extra, for the data. docs/forecasting.md explains the task.
"""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure

from refnet import forecasting, plot
from refnet._util.progress import progress_bar
from refnet.cli.outputs import check_figure_path, write_figure
from refnet.cli.terminal import fail
from refnet.datasets import load_electricity


def main(
    steps: Annotated[int, typer.Option(min=1, help="Of training.")] = forecasting.STEPS,
    seed: Annotated[int, typer.Option(min=0, help="For the weights, batches and dropout.")] = 0,
    plot_file: Annotated[Path, typer.Option("--plot", dir_okay=False)] = Path("forecast.png"),
) -> None:
    """Train on January to September 2014, then score October and the last two months."""
    check_figure_path(plot_file)
    try:
        data = load_electricity()
    except ImportError as error:
        fail(str(error))
    training, october, test = forecasting.split(data)
    print("The true temperature stands in for a weather forecast.")

    model = forecasting.new_model(seed=seed)
    wall, cpu = time.perf_counter(), time.process_time()
    with progress_bar() as bar:
        task = bar.add_task("training", total=steps)
        forecasting.fit(model, training, steps, seed=seed, after_step=lambda: bar.advance(task))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{steps} steps took {wall:.0f} s, and {cpu:.0f} s of CPU time.")

    forecast = forecasting.predict(model, test)
    write_figure(plot_file, draw(test, forecast))
    for baseline in (forecasting.same_hour_last_week, forecasting.four_week_quantiles):
        name = baseline.__name__.replace("_", " ")
        print(f"baseline, {name}: {risks(baseline(data, test.starts), test.actual)}")
    print(f"October q-risk: {risks(forecasting.predict(model, october), october.actual)}")
    covered = forecasting.coverage(forecast, test.actual)
    print(f"The 80% interval holds in {covered:.0%} of the test hours.")
    print(f"test q-risk: {risks(forecast, test.actual)}")


def risks(forecast: np.ndarray, actual: np.ndarray) -> str:
    _, p50, p90 = forecasting.q_risk(forecast, actual)
    return f"P50 {p50:.3f}, P90 {p90:.3f}"


def draw(test: forecasting.Windows, forecast: np.ndarray) -> Figure:
    """The test days with the middle and the largest error."""
    ranked = np.abs(forecast[..., 1] - test.actual).mean(axis=1).argsort()
    days = {"A typical day": ranked[len(ranked) // 2], "The worst day": ranked[-1]}
    figure = Figure(figsize=(10, 6), layout="constrained")
    for ax, (name, day) in zip(figure.subplots(2), days.items(), strict=True):
        plot.forecast(test.past[day], forecast[day], test.actual[day], ax=ax)
        date = np.datetime64("2014-01-01") + np.timedelta64(test.starts[day] // 24, "D")
        ax.set(title=f"{name}: {date}", xlabel="hours from midnight", ylabel="demand, GW")
    return figure


if __name__ == "__main__":
    typer.run(main)
