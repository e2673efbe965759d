"""What the subcommands share: results go to standard output, progress and errors to the other."""

import ast
import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from refnet._tables import printable
from refnet.cuda import executor
from refnet.cuda.runtime.choice import ExecutorError

out = Console(markup=False, highlight=False, emoji=False)

LayerOptions = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="For the layer's constructor.")
]


class Dtype(StrEnum):
    float16 = "float16"
    float32 = "float32"
    float64 = "float64"


class Backend(StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    both = "both"


def choose_layers(asked: list[str] | None, available: Iterable[str]) -> list[str]:
    known = list(dict.fromkeys(available))
    for name in asked or ():
        if name not in known:
            fail(f"there is no layer {name!r}; choose from {', '.join(known)}")
    return asked or known


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x×]\s*|\s+", text.strip("()[], "))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        fail(f"--shape: {text!r} should be positive sizes, such as 64,1024")
    return tuple(map(int, sizes))


def parse_options(texts: list[str] | None) -> dict[str, Any]:
    options = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals:
            fail(f"--option: {text!r} should be NAME=VALUE, such as axis=0")
        try:
            options[name] = ast.literal_eval(value)
        except (SyntaxError, ValueError):
            options[name] = value  # a bare word, as in op=max
    return options


def progress_bar() -> Progress:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(*columns, console=Console(stderr=True))


def fail(message: str) -> NoReturn:
    """Stop with status 2, which leaves 1 to mean a mismatch."""
    typer.echo(f"error: {printable(message)}", err=True)
    raise typer.Exit(2)


def start_executor() -> str:
    try:
        return executor()
    except ExecutorError as error:
        fail(str(error))
