"""Judging the results that another program left in an export."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from refnet._util.dtypes import dtype_named
from refnet._util.progress import with_progress_bar
from refnet.core.layer import Layer
from refnet.testing.cases.case import Case
from refnet.testing.cases.request import Inputs
from refnet.testing.numerics.passes import is_gradient
from refnet.testing.numerics.precision import Precision, rounded, stated_precision
from refnet.testing.numerics.reference import Expected
from refnet.testing.operators import spec_of
from refnet.testing.options import check_options_fit
from refnet.testing.spec import Spec
from refnet.testing.verdicts.comparison import failure
from refnet.testing.verdicts.expected import NoFormula
from refnet.testing.verdicts.manifest import (
    ARRAYS,
    Manifest,
    blaming_the_manifest,
    read_manifest,
)
from refnet.testing.verdicts.oracle_report import OracleReport
from refnet.testing.verdicts.outcomes import (
    Outcome,
    judge_case,
    with_useless_tolerances,
)
from refnet.testing.verdicts.outputs import result_types
from refnet.testing.verdicts.stored_arrays import UnusableFile, read_npy, read_result

INTEGERS: list[np.dtype] = [np.dtype(np.int64), np.dtype(np.int32)]


class ExportedOp(Layer):
    """Stands for an Op whose results are verified. All that is left of it is in the files."""

    def __init__(self, name: str) -> None:
        self._spec = Spec(name=name, inputs=Inputs(""))

    def __str__(self) -> str:
        return self._spec.name

    def forward(self, *inputs: Any, **options: Any) -> NoReturn:
        raise NoFormula("an export does not hold its Op's formula")


def verify(folder: Path, forward_only: bool = False, strict: bool = False) -> OracleReport:
    """Judge the results that a program left in an export. A damaged export raises UnusableFile."""
    manifest = read_manifest(folder)
    with blaming_the_manifest():
        precision = stated_precision(manifest["dtype"], manifest["compute"], manifest["summation"])
        for entry in manifest["cases"]:
            check_options_fit(manifest["layer"], entry["options"])
        outcomes = list(_outcomes(folder, manifest, precision, forward_only))
        if "outputs" in manifest:  # an older export's wider tolerances keep their verdicts
            outcomes = with_useless_tolerances(outcomes)
        return OracleReport.of(outcomes, precision, strict)


def _outcomes(
    folder: Path, manifest: Manifest, precision: Precision, forward_only: bool
) -> Iterator[Outcome]:
    layer = ExportedOp(manifest["layer"]) if "shapes" in manifest else manifest["layer"]
    outputs = tuple(manifest.get("outputs", ()))
    for entry in with_progress_bar(manifest["cases"], "verifying"):
        case = _read_case(folder, layer, precision.storage, outputs, entry)
        expected, got, faults = {}, {}, []
        for result in entry["results"]:
            name, shape = result["name"], tuple(result["shape"])
            if forward_only and is_gradient(name):
                continue
            arrays = {
                key: read_npy(folder, f"{case.name}/{result[key]}", shape, "float64")
                for key in ARRAYS
                if key in result
            }
            value, allowed, drift = arrays["expected"], arrays["allowed"], arrays.get("drift")
            if drift is None and precision.tf32:  # It is then unknown, and may be all of the error.
                drift = allowed
            dtype = dtype_named(result.get("dtype", precision.storage.name))
            is_integer, is_fixed = dtype.kind in "biu", result.get("exact_dtype", False)
            value = value.astype(int) if is_integer else value
            stated = dtype if is_fixed else None
            expected[name] = Expected(
                value, allowed, result["inconclusive"], dtype=stated, drift=drift
            )
            usual = INTEGERS if is_integer else result_types(precision, any_wider=True)
            dtypes = [dtype] if is_fixed else usual
            try:
                got[name] = read_result(folder, f"{case.name}/{result['stem']}", shape, dtypes)
            except UnusableFile as error:
                faults.append(failure(name, f"cannot be judged: {error}"))
        for name in got:
            got[name] = _overflowing_as_exported(got[name], expected[name], precision)
        if not expected:
            raise ValueError(f"{case.name} lists no result")
        yield judge_case(case, precision, expected, got, faults, any_wider=True)


def _overflowing_as_exported(
    got: np.ndarray, expected: Expected, precision: Precision
) -> np.ndarray:
    """An export has infinity for a value beyond its dtype, which a wider result can hold."""
    if got.dtype.kind != "f" or got.dtype == precision.storage or expected.dtype is not None:
        return got
    narrowed = rounded(got, precision.storage).astype(got.dtype)
    return np.where(np.isinf(expected.value), narrowed, got)


def _read_case(
    folder: Path, layer: Any, dtype: np.dtype, outputs: tuple[str, ...], entry: dict[str, Any]
) -> Case:
    def read(file: Any) -> Any:
        if file is None:  # an input that is left out
            return None
        name = f"{entry['name']}/{file['file']}"
        return read_npy(folder, name, tuple(file["shape"]), file["dtype"])

    spec, dy = spec_of(layer), tuple(map(read, entry["dy"]))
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
        sizes=entry.get("sizes", {}),
        outputs=outputs,
        layer_class=spec.class_for(outputs),
        counters=spec.inputs.counters,
        in_training=spec.in_training,
    )
