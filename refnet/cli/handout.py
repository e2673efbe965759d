import json
import re
from pathlib import Path
from typing import Annotated

import typer

from refnet._util.files import write_atomically
from refnet._util.folders import files_in
from refnet._util.tables import printable
from refnet.cli.terminal import fail

# Any way of writing the line that opens a part which students must not see.
_SECRET = re.compile(rb"(?im)^\W*begin[ _]+(solution|hidden[ _]+tests?|mark[ _]+scheme)")


def handout(
    source: Annotated[Path, typer.Argument(help="A folder of notebooks with their solutions.")],
    target: Annotated[Path, typer.Argument(help="A folder for the copies. No file is replaced.")],
) -> None:
    """Make students' copies of notebooks and scripts, without the solutions."""
    from refnet.puzzles.handouts import students_notebook, without_solutions

    if not source.is_dir():
        fail(f"there is no folder {str(source)!r}")
    if target.resolve().is_relative_to(source.resolve()):
        fail(f"{str(target)!r} lies in {str(source)!r}; expected a folder outside it")

    copies, unchanged = {}, []
    for path in files_in(source):
        name = path.relative_to(source)
        try:
            original = contents = path.read_bytes()
            if path.suffix.lower() == ".ipynb":
                notebook = students_notebook(json.loads(contents))
                contents = json.dumps(notebook, indent=1, ensure_ascii=False).encode() + b"\n"
            elif path.suffix.lower() == ".py":
                contents = without_solutions(contents.decode()).encode()
        except (KeyError, TypeError, AttributeError, json.JSONDecodeError):
            fail(f"{str(path)!r} is not a Jupyter notebook")
        except (OSError, ValueError) as error:
            fail(f"{str(path)!r}: {error}")
        if secret := _SECRET.search(contents):
            what = secret[1].decode().replace("_", " ").upper()
            fail(
                f"{str(path)!r} has a solution or a test that would be handed out. It must be in a "
                f"notebook or a .py file, after BEGIN {what} in capitals"
            )
        copies[target / name] = contents
        if contents == original:
            unchanged.append(str(name))

    if not copies:
        fail(f"{str(source)!r} holds no file")
    if existing := [path for path in copies if path.exists()]:
        fail(f"{str(existing[0])!r} exists, and may hold someone's work; choose another folder")
    try:
        for path, contents in copies.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, contents)
    except OSError as error:
        fail(str(error))
    typer.echo(printable(f"wrote {len(copies)} files to {target}"))
    if unchanged:
        typer.echo(printable(f"These are copied as they are: {', '.join(unchanged)}"))
