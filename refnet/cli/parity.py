from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from refnet._util.progress import with_progress_bar
from refnet.cli.terminal import (
    DEFAULT_DTYPE,
    Dtype,
    KernelsOption,
    choose_layers,
    fail,
    out,
    start_executor,
    usable_kernels,
)
from refnet.cuda.runtime.choice import describe_run
from refnet.testing import Comparison, check_parity
from refnet.testing.examples import examples
from refnet.testing.numerics.passes import OUTPUT


def parity(
    layers: Annotated[
        list[str] | None, typer.Argument(metavar="[LAYER]...", help="Registry names; all if none.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="How the arrays are stored.")] = DEFAULT_DTYPE,
    kernels: KernelsOption = None,
) -> None:
    """Judge both back ends against float64, forward and backward. Exits with 1 on a mismatch."""
    names = choose_layers(layers, (example.name for example in examples()))
    chosen_kernels, on_simulator = usable_kernels(kernels), not start_executor().compiles
    chosen = [example for example in examples(tiny=on_simulator) if example.name in names]
    if too_slow := sorted(set(names) - {example.name for example in chosen}):
        if layers:
            fail(f"the simulator is too slow for {', '.join(too_slow)}; choose another executor")
        out.print(f"The simulator is too slow for {', '.join(too_slow)}, which are left out.")

    table = Table("layer", "case", "input", "forward", "backward", box=box.SIMPLE_HEAD)
    reports = []
    for example in with_progress_bar(chosen, "checking"):
        layer, inputs = example.build(str(dtype))
        reports.append(check_parity(layer, *inputs, kernels=chosen_kernels))
        outputs = [c for c in reports[-1].comparisons if c.name.startswith(OUTPUT)]
        gradients = [c for c in reports[-1].comparisons if c not in outputs]
        shape = "×".join(map(str, next(x.shape for x in inputs if x is not None)))
        table.add_row(example.name, example.note, shape, _verdict(outputs), _verdict(gradients))

    where = describe_run(chosen_kernels)
    typer.echo(f"cpu and cuda ({where}) against the float64 reference, in {dtype}")
    out.print("Each figure is the worst error as a fraction of what rounding allows.")
    out.print(table)
    failed = [report for report in reports if not report.ok]
    for report in failed:
        typer.echo(f"{report}\n")
    out.print(f"{len(reports) - len(failed)} of {len(reports)} cases agree.")
    raise typer.Exit(1 if failed else 0)


def _verdict(comparisons: list[Comparison]) -> Text:
    worst = max(comparisons, key=lambda comparison: comparison.ratio)
    if worst.ok:
        return Text(f"ok {worst.ratio:.2f}", "green")
    return Text(f"FAILED {worst.ratio:.2g}", "bold red")
