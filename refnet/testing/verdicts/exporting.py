"""Cases as files, for a program in any language. docs/oracle.md describes the format."""

import contextlib
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from refnet._util.files import write_atomically
from refnet._util.progress import with_progress_bar
from refnet.testing.cases.case import Case
from refnet.testing.choices import for_any_choice
from refnet.testing.numerics.passes import OUTPUT, named_outputs
from refnet.testing.numerics.precision import Precision, is_float, rounded
from refnet.testing.numerics.reference import Expected, Reference
from refnet.testing.operators import is_op
from refnet.testing.verdicts.expected import expected_of_case
from refnet.testing.verdicts.manifest import (
    FORMAT,
    MANIFEST,
    blaming_the_manifest,
    files_listed_in,
    read_manifest,
)
from refnet.testing.verdicts.stored_arrays import UnusableFile, write_npy


def export(cases: list[Case], precision: Precision, folder: Path, overwrite: bool = False) -> None:
    """Write a folder for each case, and last the manifest, so that half an export has none.

    With `overwrite`, an earlier export is deleted first, along with its results.
    """
    earlier = _files_of_earlier_export(folder)
    if earlier and not overwrite:
        raise FileExistsError(f"{str(folder / MANIFEST)!r} exists; nothing was written")

    entries, arrays = [], dict[Path, np.ndarray]()
    for case in with_progress_bar(cases, "exporting"):
        entry, own = _described(case, precision)
        entries.append(entry)
        arrays |= {folder / case.name / name: array for name, array in own.items()}
    manifest = {
        "format": FORMAT,
        "layer": str(layer := cases[0].layer),
        **({"shapes": layer.shapes} if is_op(layer) else {}),
        "outputs": cases[0].outputs,
        "dtype": precision.storage.name,
        "compute": precision.compute_name,
        "summation": precision.summation,
        "cases": entries,
    }
    text = json.dumps(manifest, indent=1, allow_nan=False, default=lambda x: np.asarray(x).tolist())

    # Results that are already there must go, or a program that writes none would pass.
    in_the_way = [path for path in files_listed_in(manifest, folder) if os.path.lexists(path)]
    if in_the_way and not overwrite:
        raise FileExistsError(f"{str(in_the_way[0])!r} exists; nothing was written")
    _delete([*in_the_way, *earlier], folder)
    for path, array in arrays.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_npy(path, array)
    write_atomically(folder / MANIFEST, text.encode())


def _files_of_earlier_export(folder: Path) -> list[Path]:
    """The manifest comes last, so that an interrupted deletion can be taken up again."""
    if not os.path.lexists(folder / MANIFEST):
        return []
    try:
        with blaming_the_manifest():
            return [*files_listed_in(read_manifest(folder), folder), folder / MANIFEST]
    except UnusableFile as error:
        raise UnusableFile(
            f"{str(folder / MANIFEST)!r} is not the manifest of an export that this refnet can "
            "replace, and nothing was written. Choose another folder, or move that file"
        ) from error


def _delete(paths: list[Path], folder: Path) -> None:
    """Delete the files, and each case's folder that is then empty."""
    for path in paths:
        if os.path.lexists(path) and not (path.is_file() or path.is_symlink()):
            raise UnusableFile(f"{str(path)!r} is not a regular file; nothing was written")
    for path in paths:
        path.unlink(missing_ok=True)
    for case_folder in {path.parent for path in paths} - {folder}:
        with contextlib.suppress(OSError):  # it still holds files of the user's
            case_folder.rmdir()


def _described(case: Case, precision: Precision) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A case's entry in the manifest, and its arrays by file name."""
    arrays = {}

    def file(name: str, array: np.ndarray) -> dict[str, Any]:
        arrays[path := f"{_stem(name)}.npy"] = array
        return {"name": name, "file": path, "shape": array.shape, "dtype": array.dtype.name}

    def result(name: str, expected: Expected) -> dict[str, Any]:
        is_integer = not is_float(expected.value)
        dtype = expected.dtype or (np.dtype(np.int64) if is_integer else precision.storage)
        overflowed = np.isinf(rounded(expected.value, dtype))
        overflowed &= np.isfinite(expected.allowed)
        value = np.where(overflowed, np.copysign(np.inf, expected.value), expected.value)
        return {
            "name": name,
            "stem": _stem(name),
            "shape": value.shape,
            "dtype": dtype.name,
            **({"exact_dtype": True} if expected.dtype is not None else {}),
            "expected": file(f"expected {name}", value)["file"],
            "allowed": file(f"allowed {name}", np.where(overflowed, 0, expected.allowed))["file"],
            "inconclusive": expected.inconclusive,
        } | (
            {}
            if expected.drift is None
            else {"drift": file(f"drift {name}", expected.drift)["file"]}
        )

    dy = {} if case.dy is None else named_outputs(case.dy)
    entry = {
        **{
            key: getattr(case, key)
            for key in ("name", "kind", "tags", "width", "options", "seed", "sizes")
        },
        "listed_with": {"options": case.asked, "seed": case.draw},
        "inputs": [x if x is None else file(f"input {i}", x) for i, x in enumerate(case.inputs)],
        "params": [file(name, param) for name, param in case.params.items()],
        "dy": [
            file(name.replace(OUTPUT, "dy"), part) for name, part in dy.items() if part is not None
        ],
        "results": [result(*item) for item in _expected(case, precision).items()],
    }
    return entry, arrays


def _expected(case: Case, precision: Precision) -> Reference:
    """`verify` will not have an Op's formula, so its conventions are allowed for beforehand."""
    if not is_op(case.layer):
        return expected_of_case(case, precision)
    return for_any_choice(partial(expected_of_case, case, precision, absolute_tails=True))


def _stem(name: str) -> str:
    return name.replace(" ", "_")
