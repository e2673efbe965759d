import contextlib
import sys
from typing import Annotated

import typer

from refnet.cli import oracle_options as shared
from refnet.cli.finding import WHERE, Finder
from refnet.cli.terminal import LayerOptions, fail, parse_options
from refnet.testing import check_implementation

STATED = "In place of the computed tolerance."


def check(
    layer: shared.LayerName,
    forward: Annotated[
        str | None, typer.Argument(help=f"{WHERE} Or give --backward alone.")
    ] = None,
    backward: Annotated[str | None, typer.Option(help=WHERE)] = None,
    dtype: shared.Storage = "float32",
    option: LayerOptions = None,
    compute: shared.Compute = None,
    summation: shared.Summation = "sequential",
    framework: Annotated[str, typer.Option(help="numpy, or torch for tensors.")] = "numpy",
    device: Annotated[str | None, typer.Option(help="Of the tensors, such as cuda.")] = None,
    skip: shared.Skip = None,
    max_width: shared.MaxWidth = None,
    huge: Annotated[bool, typer.Option("--huge", help="Add over 2³¹ elements.")] = False,
    rtol: Annotated[float | None, typer.Option(help=STATED)] = None,
    atol: Annotated[float | None, typer.Option(help=STATED)] = None,
    strict: shared.Strict = False,
    as_json: shared.Json = False,
    size: shared.Sizes = None,
    outputs: shared.Outputs = None,
    include: shared.Include = None,
    time_limit: Annotated[
        float, typer.Option(help="Seconds for your code, before large cases are left out; or inf.")
    ] = 15,
) -> None:
    """Check your own implementation of a layer. Exits with 1 if it is wrong."""
    # What the user's code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        find = Finder()
        functions = [name if name is None else find.function(name) for name in (forward, backward)]
        subject = find.layer(layer)
        try:
            report = check_implementation(
                subject,
                functions[0],
                functions[1],
                dtype,
                parse_options(option),
                sizes=shared.parse_sizes(size),
                outputs=shared.parse_outputs(outputs),
                skip=skip or (),
                max_width=max_width,
                include=include or (),
                huge=huge,
                time_limit=time_limit,
                compute=compute,
                summation=summation,
                framework=framework,
                device=device,
                strict=strict,
                rtol=rtol,
                atol=atol,
            )
        except (TypeError, ValueError, ImportError) as error:
            fail(str(error))
    shared.finish(report, as_json)
