"""Cases as files, for a program in any language. docs/oracle.md describes the format."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from refnet._files import write_atomically
from refnet.testing.cases import Case
from refnet.testing.comparison import failure
from refnet.testing.oracle_report import OracleReport
from refnet.testing.outcomes import Outcome, expected_of, held_to_one_rule, judge_case
from refnet.testing.passes import OUTPUT, named_outputs
from refnet.testing.precision import Precision, rounded, stated_precision
from refnet.testing.reference import Expected
from refnet.testing.stored_arrays import UnusableFile, inside, read_npy, read_result, write_npy

FORMAT = 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 2**24


def export(cases: list[Case], precision: Precision, folder: Path, overwrite: bool = False) -> None:
    """Write a folder for each case, and last the manifest, so that half an export has none."""
    entries, arrays = [], dict[Path, np.ndarray]()
    for case in cases:
        entry, own = _described(case, precision)
        entries.append(entry)
        arrays |= {folder / case.name / name: array for name, array in own.items()}
    manifest = {
        "format": FORMAT,
        "layer": cases[0].layer,
        "dtype": precision.storage.name,
        "compute": precision.compute_name,
        "summation": precision.summation,
        "cases": entries,
    }
    text = json.dumps(manifest, indent=1, allow_nan=False, default=lambda x: np.asarray(x).tolist())

    # An earlier run's results must go, or they would vouch for a program that wrote none.
    stale = [
        folder / entry["name"] / (result["stem"] + suffix)
        for entry in entries
        for result in entry["results"]
        for suffix in (".npy", ".bin")
    ]
    for path in (folder / MANIFEST, *arrays, *stale):
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError(f"{str(path)!r} exists; nothing was written")
        inside(folder, str(path.relative_to(folder)))
    for path in (folder / MANIFEST, *stale):
        path.unlink(missing_ok=True)
    for path, array in arrays.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_npy(path, array)
    write_atomically(folder / MANIFEST, text.encode())


def _described(case: Case, precision: Precision) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A case's entry in the manifest, and its arrays by file name."""
    arrays = {}

    def file(name: str, array: np.ndarray) -> dict[str, Any]:
        arrays[path := f"{_stem(name)}.npy"] = array
        return {"name": name, "file": path, "shape": array.shape, "dtype": array.dtype.name}

    def result(name: str, expected: Expected) -> dict[str, Any]:
        overflowed = np.isinf(rounded(expected.value, precision.storage))
        value = np.where(overflowed, np.copysign(np.inf, expected.value), expected.value)
        return {
            "name": name,
            "stem": _stem(name),
            "shape": value.shape,
            "expected": file(f"expected {name}", value)["file"],
            "allowed": file(f"allowed {name}", np.where(overflowed, 0, expected.allowed))["file"],
            "inconclusive": expected.inconclusive,
        }

    dy = {} if case.dy is None else named_outputs(case.dy)
    entry = {
        **{key: getattr(case, key) for key in ("name", "kind", "tags", "width", "options", "seed")},
        "listed_with": {"options": case.asked, "seed": case.draw},
        "inputs": [x if x is None else file(f"input {i}", x) for i, x in enumerate(case.inputs)],
        "params": [file(name, param) for name, param in case.params.items()],
        "dy": [file(name.replace(OUTPUT, "dy"), part) for name, part in dy.items()],
        "results": [result(*item) for item in expected_of(case, precision).items()],
    }
    return entry, arrays


def _stem(name: str) -> str:
    return name.replace(" ", "_")


def verify(folder: Path, forward_only: bool = False, strict: bool = False) -> OracleReport:
    """Judge the results that a program left in an export. A damaged export raises UnusableFile."""
    path = inside(folder, MANIFEST)
    if not path.is_file() or path.stat().st_size > MAX_MANIFEST_BYTES:
        raise UnusableFile(f"{str(folder / MANIFEST)!r} is missing, or is not an export's manifest")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            found = manifest["format"]
            raise UnusableFile(f"{MANIFEST} has format {found!r}; this refnet reads {FORMAT}")
        precision = stated_precision(manifest["dtype"], manifest["compute"], manifest["summation"])
        outcomes = list(_outcomes(folder, manifest, precision, forward_only))
        return OracleReport.of(held_to_one_rule(outcomes), precision, strict)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UnusableFile(f"{MANIFEST} is damaged ({type(error).__name__}: {error})") from error


def _outcomes(
    folder: Path, manifest: dict[str, Any], precision: Precision, forward_only: bool
) -> Iterator[Outcome]:
    for entry in manifest["cases"]:
        case = _read_case(folder, manifest["layer"], precision.storage, entry)
        expected, got, faults = {}, {}, []
        for result in entry["results"]:
            name, shape = result["name"], tuple(result["shape"])
            if forward_only and not name.startswith(OUTPUT):
                continue
            value, allowed = (
                read_npy(folder, f"{case.name}/{result[key]}", shape, "float64")
                for key in ("expected", "allowed")
            )
            expected[name] = Expected(value, allowed, result["inconclusive"])
            try:
                got[name] = read_result(folder, f"{case.name}/{result['stem']}", shape, case.dtype)
            except UnusableFile as error:
                faults.append(failure(name, f"cannot be judged: {error}"))
        if not expected:
            raise ValueError(f"{case.name} lists no result")
        yield judge_case(case, precision, expected, got, faults)


def _read_case(folder: Path, layer: str, dtype: np.dtype, entry: dict[str, Any]) -> Case:
    def read(file: Any) -> Any:
        if file is None:  # an input that is left out
            return None
        name = f"{entry['name']}/{file['file']}"
        return read_npy(folder, name, tuple(file["shape"]), file["dtype"])

    dy = tuple(map(read, entry["dy"]))
    return Case(
        layer=layer,
        dtype=dtype,
        **{key: entry[key] for key in ("name", "kind", "width", "options", "seed")},
        inputs=tuple(map(read, entry["inputs"])),
        params={file["name"]: read(file) for file in entry["params"]},
        dy=dy if len(dy) > 1 else next(iter(dy), None),
        tags=tuple(entry["tags"]),
        asked=entry["listed_with"]["options"],
        draw=entry["listed_with"]["seed"],
    )
