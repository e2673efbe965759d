import math
from typing import Annotated

import typer

from refnet.benchmark.workloads import MATRICES, workload
from refnet.cli.terminal import (
    DEFAULT_DTYPE,
    Dtype,
    KernelsOrBothOption,
    LayerOptions,
    each_of_the_kernels,
    fail,
    parse_options,
    parse_shape,
)
from refnet.compiler.availability import why_no_compiler
from refnet.testing.cases import limits

MAX_ELEMENTS, MAX_FLOPS = 2**24, 2**30  # minutes on the emulator

# These take seconds even on the plain kernels. A matrix's work grows with the square of its width.
SHAPE, MATRIX_SHAPE = "64,256", "64,64"
SHAPE_HELP = f"Of the input. By default {SHAPE}, or {MATRIX_SHAPE} with matrix products."


def profile(
    layer: Annotated[str, typer.Argument(help="A registry name.")],
    shape: Annotated[str | None, typer.Option(help=SHAPE_HELP)] = None,
    dtype: Annotated[Dtype, typer.Option(help="How the arrays are stored.")] = DEFAULT_DTYPE,
    option: LayerOptions = None,
    kernels: KernelsOrBothOption = None,
) -> None:
    """Count a layer's memory traffic by line, on the emulator, or compare plain with tuned."""
    if shape is None:
        shape = MATRIX_SHAPE if layer in MATRICES else SHAPE
    sizes = parse_shape(shape)
    if math.prod(sizes) > MAX_ELEMENTS:
        fail(f"--shape has {math.prod(sizes):,} elements; the limit is {MAX_ELEMENTS:,}")
    try:
        work = workload(
            layer, sizes, str(dtype), parse_options(option), MAX_FLOPS, limits.MAX_ELEMENTS
        )
    except (TypeError, ValueError) as error:
        fail(str(error))
    chosen = each_of_the_kernels(kernels)
    if reason := why_no_compiler():
        fail(f"profiling needs the emulator, but {reason}")

    # It loads the emulator, which the other commands, on a GPU, do without.
    from refnet.benchmark.counts import comparison, count_passes

    counted = {name: count_passes(work, name) for name in chosen}
    title = f"{work.layer!r} on {'×'.join(map(str, sizes))} {dtype}"
    forward, backward, both = counted[chosen[0]]
    if len(chosen) == 1:
        typer.echo(f"{title}, {chosen[0]} kernels")
        typer.echo(f"\nForward. {forward}\n\nBackward. {backward}\n\n{both.resources()}")
    else:
        caption = f"Counted on the emulator; compiled by {' and '.join(both.compilers)}"
        typer.echo(f"{title}\n\n{comparison(caption, work, counted)}")
