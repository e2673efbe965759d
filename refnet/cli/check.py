import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from refnet.cli import oracle_options as shared
from refnet.cli.terminal import LayerOptions, fail, parse_options, progress_bar
from refnet.testing import check_implementation, list_cases

WHERE = "module:function, or file.py:function."
STATED = "In place of the computed tolerance."


def check(
    layer: shared.LayerName,
    forward: Annotated[str, typer.Argument(help=WHERE)],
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
) -> None:
    """Check your own implementation of a layer. Exits with 1 if it is wrong."""
    namespace_of = cache(_namespace_of)  # a file runs once, though it holds both functions
    # What the candidate prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        functions = [_find(name, namespace_of) for name in (forward, backward) if name is not None]
        try:
            cases = list_cases(
                layer, dtype, parse_options(option), skip=skip or (), max_width=max_width, huge=huge
            )
            with progress_bar() as progress:
                report = check_implementation(
                    layer,
                    *functions,
                    compute=compute,
                    summation=summation,
                    framework=framework,
                    device=device,
                    cases=progress.track(cases, description="checking"),
                    strict=strict,
                    rtol=rtol,
                    atol=atol,
                )
        except (TypeError, ValueError, ImportError) as error:
            fail(str(error))
    shared.finish(report, as_json)


def _find(name: str, namespace_of: Callable[[str], dict[str, Any]]) -> Any:
    where, _, function = name.rpartition(":")
    if not where or not function:
        fail(f"{name!r} should be {WHERE.rstrip('.')}")
    try:
        namespace = namespace_of(where)
    except (Exception, SystemExit) as error:
        fail(f"loading {where!r} raised {error!r}")
    if not callable(namespace.get(function)):
        fail(f"{where!r} has no function {function!r}")
    return namespace[function]


def _namespace_of(where: str) -> dict[str, Any]:
    """As with `python file.py` and `python -m module`, the code can import what lies beside it."""
    if where.endswith(".py"):
        sys.path.insert(0, str(Path(where).resolve().parent))
        spec: Any = importlib.util.spec_from_file_location(Path(where).stem, where)
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(spec.name, module)  # dataclasses and JIT compilers look it up
        spec.loader.exec_module(module)
        return vars(module)
    sys.path.insert(0, str(Path.cwd()))
    return vars(importlib.import_module(where))
