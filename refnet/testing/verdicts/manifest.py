"""An export's manifest: reading it, and finding the files that belong to the export."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from refnet.testing.verdicts.stored_arrays import UnusableFile, inside

FORMAT = 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 2**24
ARRAYS = ("expected", "allowed", "drift")  # the files that describe a result. It may lack the last.
RESULT_SUFFIXES = (".npy", ".bin")

Manifest = dict[str, Any]


def read_manifest(folder: Path) -> Manifest:
    path = inside(folder, MANIFEST)
    if not path.is_file() or path.stat().st_size > MAX_MANIFEST_BYTES:
        raise UnusableFile(f"{str(folder / MANIFEST)!r} is missing, or is not an export's manifest")
    with blaming_the_manifest():
        manifest = json.loads(path.read_bytes())
        if (found := manifest["format"]) != FORMAT:
            raise UnusableFile(f"{MANIFEST} has format {found!r}; this refnet reads {FORMAT}")
        if missing := {"layer", "dtype", "compute", "summation", "cases"} - manifest.keys():
            raise KeyError(min(missing))
    return manifest


@contextmanager
def blaming_the_manifest() -> Iterator[None]:
    """Turn the errors that a missing or ill-typed entry causes into one that names the file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UnusableFile(f"{MANIFEST} is damaged ({type(error).__name__}: {error})") from error


def files_listed_in(manifest: Manifest, folder: Path) -> list[Path]:
    """Every place for a result, and then every array that `export` wrote."""
    results, arrays = [], []
    for case in manifest["cases"]:
        stems = [result["stem"] for result in case["results"]]
        names = [stem + suffix for stem in stems for suffix in RESULT_SUFFIXES]
        results += [_case_file(folder, case["name"], name) for name in names]
        names = [file["file"] for file in (*case["inputs"], *case["params"], *case["dy"]) if file]
        names += [result[key] for result in case["results"] for key in ARRAYS if key in result]
        arrays += [_case_file(folder, case["name"], name) for name in names]
    return results + arrays


def _case_file(folder: Path, case: str, name: str) -> Path:
    """These paths get deleted, so an edited manifest must not be able to name any other file."""
    path = folder / case / name
    is_plain = (path.parent.name, path.name) == (case, name) and path.suffix in RESULT_SUFFIXES
    if not is_plain or inside(folder, case) != folder.resolve() / case:
        raise UnusableFile(f"{case}/{name} is not an array in a case's own folder")
    return path
