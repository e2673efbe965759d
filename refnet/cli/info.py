import platform
from importlib import metadata

import typer

import refnet
from refnet.cli.terminal import start_executor
from refnet.cuda.runtime.choice import EXECUTORS, why_unavailable


def info() -> None:
    """Show the versions in use, what runs the kernels, and how to get something better."""
    _line("refnet", refnet.__version__)
    _line("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("numpy", "numba", "numba-cuda"):
        try:
            _line(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _line(package, "not installed")

    executor = start_executor()
    chosen = executor.name
    _line("executor", f"{chosen}: {EXECUTORS[chosen]}")
    for better in list(EXECUTORS)[: list(EXECUTORS).index(chosen)]:
        reason = why_unavailable(better) or f"available, but REFNET_EXECUTOR is {chosen}"
        _line(f"no {better}", reason)
    if executor.is_emulating():
        from refnet.compiler.numba.cache import cache_folder

        _line("PTX cache", str(cache_folder()))


def _line(label: str, text: str) -> None:
    typer.echo(f"{label:<13}{text}")
