import json
import os
import signal
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

import refnet
from refnet._util.instrumentation import MAX_INSTRUCTIONS
from refnet.cli.terminal import CardOption, SampleOption, fail, parse_card
from refnet.compiler.architectures import Architecture, architecture
from refnet.compiler.availability import simulating, why_no_compiler
from refnet.compiler.cuda_cpp import nvcc

OPTIONS_COME_FIRST = {"allow_interspersed_args": False}  # what follows the script goes to it
HEADER_SUFFIXES = (".h", ".cuh", ".hpp")
PACKAGE = Path(refnet.__file__).parent


def run(
    program: Annotated[
        list[str],
        typer.Argument(help="A Python script or the sources of a C++ program, then its arguments."),
    ],
    module: Annotated[
        bool, typer.Option("-m", help="The program is a module, such as pytest.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Print the memory traffic and a bound on the time.")
    ] = False,
    card: CardOption = None,
    sample: SampleOption = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Go on after a fault, and list all at the end.")
    ] = False,
    every_config: Annotated[
        bool, typer.Option("--every-config", help="Check all configs of each @triton.autotune.")
    ] = False,
    arch: Annotated[str | None, typer.Option(help="Such as sm_75. By default, sm_80.")] = None,
    max_instructions: Annotated[
        int, typer.Option(min=0, help="Stop a kernel that runs longer. 0 means no limit.")
    ] = MAX_INSTRUCTIONS,
    include: Annotated[
        list[str] | None, typer.Option("-I", help="For C++: a folder of headers.")
    ] = None,
    define: Annotated[
        list[str] | None, typer.Option("-D", help="For C++: a macro, as NAME or NAME=VALUE.")
    ] = None,
) -> None:
    """Run an unchanged program on the emulator, with the sanitizer on.

    It may be in CUDA C++, or use Numba, Triton or PyTorch. Flags for nvcc, such as -std=c++20,
    go in the environment variable NVCC_APPEND_FLAGS.
    """
    try:
        target = architecture(arch)
    except ValueError as error:
        fail(str(error))
    if simulating():
        fail(f"the emulator runs compiled kernels, but {why_no_compiler()}")
    if not module and not Path(program[0]).exists():
        fail(f"there is no file {program[0]!r}")
    if not profile and (card is not None or sample):
        fail("--card and --sample need --profile")
    flags = [
        *(f"-I{folder}" for folder in include or ()),
        *(f"-D{macro}" for macro in define or ()),
    ]
    if not module and program[0].endswith(nvcc.SUFFIXES):
        command = _command_for_cpp(program, flags)
    elif flags:
        fail("-I and -D are for a program in CUDA C++")
    else:
        command = [sys.executable, "-m" if module else "--", *program]

    settings = {
        "max_instructions": max_instructions or None,
        "profile": {"card": parse_card(card), "sample": sample} if profile else None,
        "findings": None,
        "every_config": every_config,
        "pid": os.getpid(),
        "prefix": sys.prefix,
    }
    typer.echo(f"refnet: kernels run on the emulator of {target}, not on a GPU.", err=True)
    if sample:
        warning = f"only {sample} of each launch's blocks run, so the results are not valid."
        typer.echo(f"refnet: {warning}", err=True)
    if keep_going:
        raise typer.Exit(_run_and_list_findings(command, settings, target))
    if os.name == "nt":  # where a process cannot be replaced by another
        raise typer.Exit(subprocess.call(command, env=_environment(settings, target)))
    os.execve(sys.executable, command, _environment(settings, target))


def _command_for_cpp(program: list[str], flags: list[str]) -> list[str]:
    """The sources end at the first word that names none, or at `--`."""
    sources = list(takewhile(lambda word: word.endswith(nvcc.SUFFIXES), program))
    arguments = program[len(sources) :]
    if arguments and arguments[0].endswith(HEADER_SUFFIXES):
        fail(f"{arguments[0]!r} is a header. Leave it out, and give its folder with -I if need be")
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    for source in sources:
        if not Path(source).is_file():
            fail(f"there is no file {source!r}")
    if reason := nvcc.why_no_nvcc():
        fail(reason)
    start = (
        f"import sys; sys.path.append({str(PACKAGE.parent)!a}); "
        "from refnet.emulator.frontends.cuda_runtime.program import run; "
        f"run(*{(sources, flags, arguments)!a})"
    )
    return [sys.executable, "-P", "-c", start]  # -P keeps the current folder's modules out.


def _environment(settings: dict[str, Any], target: Architecture) -> dict[str, str]:
    folders = (str(PACKAGE / "emulator" / "frontends" / "startup"), os.environ.get("PYTHONPATH"))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "REFNET_ARCH": str(target),
        "REFNET_RUN": json.dumps(settings),
    }
    environment.pop("TRITON_INTERPRET", None)
    return environment


def _run_and_list_findings(
    command: list[str], settings: dict[str, Any], target: Architecture
) -> int:
    """This process stays, so that a finding in any of the program's processes fails the run."""
    from refnet.emulator.errors import KernelError
    from refnet.emulator.tools.findings import Findings

    with TemporaryDirectory() as folder:
        (file := Path(folder, "findings.jsonl")).touch()
        child = subprocess.Popen(
            command, env=_environment(settings | {"findings": str(file)}, target)
        )
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends Ctrl-C to the child too.
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
        found = Findings()
        for identity, message in map(json.loads, file.read_text().splitlines()):
            found._add(identity, KernelError(message))
    caveat = ", but the program failed" if status and not found else ""
    typer.echo(f"refnet: {found!r}{caveat}", err=True)
    if status < 0:
        return 128 - status  # as shells report a signal
    return status or int(bool(found))
