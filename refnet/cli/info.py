import platform
from importlib import metadata

import typer

import refnet
from refnet.cli.terminal import fail
from refnet.cuda.runtime.choice import EXECUTORS, ExecutorError, executor, obstacle


def info() -> None:
    """Show the versions in use, what runs the kernels, and how to get something better."""
    _line("refnet", refnet.__version__)
    _line("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("numpy", "numba", "numba-cuda"):
        try:
            _line(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _line(package, "not installed")

    # Asked first: once the simulator has been chosen, that choice is all that is in the way.
    obstacles = {name: obstacle(name) for name in ("gpu", "emulator")}
    try:
        chosen = executor()
    except ExecutorError as error:
        fail(str(error))
    _line("executor", f"{chosen}: {EXECUTORS[chosen]}")
    for better in list(EXECUTORS)[: list(EXECUTORS).index(chosen)]:
        _line(f"no {better}", obstacles[better] or f"available, but REFNET_EXECUTOR is {chosen}")
    if chosen == "emulator":
        from refnet.emulator.cache import cache_folder

        _line("PTX cache", str(cache_folder()))


def _line(label: str, text: str) -> None:
    typer.echo(f"{label:<13}{text}")
