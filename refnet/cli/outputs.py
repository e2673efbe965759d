"""Files that commands write. Paths are checked before the work, so that a typo wastes no run."""

from io import BytesIO
from pathlib import Path
from typing import Any

import typer

from refnet._util.files import write_atomically
from refnet.cli.terminal import fail


def check_path(path: Path) -> None:
    if not path.parent.is_dir():
        fail(f"there is no folder {str(path.parent)!r}")


def check_figure_path(path: Path) -> None:
    check_path(path)
    if _image_format(path) not in ("png", "pdf", "svg", "jpg", "jpeg"):
        fail(f"--plot: {path.name!r} should end in .png, .pdf, .svg or .jpg")


def _image_format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".") or "png"


def write(path: Path, contents: bytes) -> None:
    try:
        write_atomically(path, contents)
    except OSError as error:
        fail(str(error))
    typer.echo(f"wrote {path}")


def write_figure(path: Path, figure: Any) -> None:
    image = BytesIO()
    figure.savefig(image, format=_image_format(path))
    write(path, image.getvalue())
