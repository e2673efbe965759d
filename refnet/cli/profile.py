import math
from typing import Annotated

import typer

from refnet.benchmark.workloads import workload
from refnet.cli.terminal import (
    DEFAULT_DTYPE,
    Dtype,
    LayerOptions,
    fail,
    parse_options,
    parse_shape,
    start_executor,
)
from refnet.compiler.availability import why_no_compiler
from refnet.testing.cases import limits

MAX_ELEMENTS, MAX_FLOPS = 2**24, 2**30  # a few minutes on the emulator


def profile(
    layer: Annotated[str, typer.Argument(help="A registry name.")],
    shape: Annotated[str, typer.Option(help="Of the input, such as 64,1024.")] = "64,1024",
    dtype: Annotated[Dtype, typer.Option(help="How the arrays are stored.")] = DEFAULT_DTYPE,
    option: LayerOptions = None,
) -> None:
    """Count a layer's memory traffic by line of code, on the emulator, forward and backward."""
    sizes = parse_shape(shape)
    if math.prod(sizes) > MAX_ELEMENTS:
        fail(f"--shape has {math.prod(sizes):,} elements; the limit is {MAX_ELEMENTS:,}")
    try:
        work = workload(
            layer, sizes, str(dtype), parse_options(option), MAX_FLOPS, limits.MAX_ELEMENTS
        )
    except (TypeError, ValueError) as error:
        fail(str(error))
    start_executor()
    if reason := why_no_compiler():
        fail(f"profiling needs the emulator, but {reason}")

    from refnet import emulator  # the other commands, on a GPU, do without it

    work = work.on_device()
    with emulator.profile() as both_passes:
        with emulator.profile() as forward:
            _, cache = work.layer.forward(*work.inputs, train=True, seed=0)
        with emulator.profile() as backward:
            work.layer.backward(work.dy, cache)
    typer.echo(f"{work.layer!r} on {'×'.join(map(str, sizes))} {dtype}")
    typer.echo(f"\nForward. {forward}\n\nBackward. {backward}\n\n{both_passes.resources()}")
