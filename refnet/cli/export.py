from pathlib import Path
from typing import Annotated

import typer

from refnet.cli import oracle_options as shared
from refnet.cli.finding import Finder
from refnet.cli.terminal import LayerOptions, fail, parse_options
from refnet.testing import list_cases
from refnet.testing.numerics.precision import stated_precision
from refnet.testing.verdicts import exporting
from refnet.testing.verdicts.stored_arrays import UnusableFile


def export(
    layer: shared.LayerName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")],
    dtype: shared.Storage = "float32",
    option: LayerOptions = None,
    compute: shared.Compute = None,
    summation: shared.Summation = "sequential",
    skip: shared.Skip = None,
    max_width: shared.MaxWidth = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an earlier export, and delete its results.")
    ] = False,
    size: shared.Sizes = None,
    outputs: shared.Outputs = None,
    include: shared.Include = None,
) -> None:
    """Write a layer's cases as .npy files, for a program in any language."""
    try:
        precision = stated_precision(dtype, compute, summation)
        kinds = ["strided", "second-call", *(skip or ())]  # A file has no strides and no address.
        cases = list_cases(
            Finder().layer(layer),
            dtype,
            parse_options(option),
            sizes=shared.parse_sizes(size),
            outputs=shared.parse_outputs(outputs),
            skip=kinds,
            max_width=max_width,
            include=include or (),
        )
        exporting.export(cases, precision, folder, overwrite=force)
    except FileExistsError as error:
        fail(f"{error}. Give --force to overwrite it" if error.errno is None else str(error))
    except (TypeError, ValueError, OSError, UnusableFile) as error:
        fail(str(error))
    typer.echo(f"wrote {len(cases)} cases of {layer} in {precision.storage} to {folder}")
    typer.echo(
        "Leave each result beside its inputs, as manifest.json names it; then: refnet verify"
    )
