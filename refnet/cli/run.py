import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

import refnet
from refnet.cli.terminal import fail
from refnet.compiler.architectures import architecture
from refnet.compiler.availability import simulating, why_no_compiler

OPTIONS_COME_FIRST = {"allow_interspersed_args": False}  # what follows the script goes to it
PACKAGE = Path(refnet.__file__).parent


def run(
    program: Annotated[
        list[str],
        typer.Argument(help="A script and its arguments, as you would give them to python."),
    ],
    module: Annotated[
        bool, typer.Option("-m", help="The program is a module, such as pytest.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Print the memory traffic at the end.")
    ] = False,
    arch: Annotated[str | None, typer.Option(help="Such as sm_75. By default, sm_80.")] = None,
    max_instructions: Annotated[
        int, typer.Option(min=0, help="Stop a kernel that runs longer. 0 means no limit.")
    ] = 1_000_000,
) -> None:
    """Run an unchanged Numba or Triton program on the emulator, with the sanitizer on."""
    try:
        target = architecture(arch)
    except ValueError as error:
        fail(str(error))
    if simulating():
        fail(f"the emulator runs compiled kernels, but {why_no_compiler()}")
    if not module and not Path(program[0]).exists():
        fail(f"there is no file {program[0]!r}")

    settings = {
        "max_instructions": max_instructions or None,
        "profile": profile,
        "pid": os.getpid(),
        "prefix": sys.prefix,
    }
    folders = (str(PACKAGE / "emulator" / "frontends" / "startup"), os.environ.get("PYTHONPATH"))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "REFNET_ARCH": str(target),
        "REFNET_RUN": json.dumps(settings),
    }
    environment.pop("TRITON_INTERPRET", None)
    typer.echo(f"refnet: kernels run on the emulator of {target}, not on a GPU.", err=True)
    command = [sys.executable, "-m" if module else "--", *program]
    if os.name == "nt":  # where a process cannot be replaced by another
        raise typer.Exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
