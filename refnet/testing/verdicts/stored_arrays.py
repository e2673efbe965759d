"""Arrays in an export's folder. Another program wrote some of them, so each is checked."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.format import open_memmap

from refnet._util.dtypes import dtype_named
from refnet.testing.numerics.precision import rounded


class UnusableFile(Exception):
    """A file is missing, damaged, or not where it should be. The message names it."""


def inside(folder: Path, name: str) -> Path:
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise UnusableFile(f"{name} leads outside the folder")
    return path


def write_npy(path: Path, array: np.ndarray) -> None:
    """Little-endian and in C order. The format has no bfloat16 or float8, so their bits go."""
    if hasattr(ml_dtypes, array.dtype.name):
        array = array.view(f"u{array.itemsize}")
    np.save(path, array.astype(array.dtype.newbyteorder("<"), order="C"))


def read_result(
    folder: Path, stem: str, shape: tuple[int, ...], dtypes: Sequence[np.dtype]
) -> np.ndarray:
    """A .npy file may have any of the dtypes. A raw one cannot say, and so has the first."""
    npy, raw = (inside(folder, stem + suffix) for suffix in (".npy", ".bin"))
    if npy.exists() and raw.exists():
        raise UnusableFile(f"{stem}.npy and {stem}.bin both exist; remove the stale one")
    if npy.exists():
        return read_npy(folder, f"{stem}.npy", shape, *(dtype.name for dtype in dtypes))
    if not raw.is_file():
        raise UnusableFile(f"{stem}.npy or {stem}.bin is missing")
    dtype = dtypes[0]
    found, needed = raw.stat().st_size, math.prod(shape) * dtype.itemsize
    if found != needed:
        raise UnusableFile(f"{stem}.bin has {found} bytes; expected {needed}, for {dtype} {shape}")
    bits = np.fromfile(raw, f"<u{dtype.itemsize}")
    return bits.astype(f"=u{dtype.itemsize}").view(dtype).reshape(shape)


def read_npy(
    folder: Path, name: str, shape: tuple[int, ...], dtype: str, *others: str
) -> np.ndarray:
    path = inside(folder, name)
    if not path.is_file():
        raise UnusableFile(f"{name} is missing")
    try:
        # Mapping allocates nothing, and refuses pickles and a file too short for its shape.
        with np.errstate(over="ignore"):
            mapped: Any = open_memmap(path, mode="r")
    except Exception as error:  # NumPy raises many kinds for a bad header
        raise UnusableFile(f"{name} is not a whole .npy file of numbers ({error})") from error
    if mapped.shape != shape:
        raise UnusableFile(f"{name} has shape {mapped.shape}; expected {shape}")
    if extra := path.stat().st_size - mapped.offset - mapped.nbytes:
        raise UnusableFile(f"{name} has {extra} bytes after its array")

    array = np.array(mapped, mapped.dtype.newbyteorder("="), order="C")
    bits = 8 * dtype_named(dtype).itemsize if hasattr(ml_dtypes, dtype) else 0
    if array.dtype.name in (f"uint{bits}", f"int{bits}", f"void{bits}"):
        return array.view(dtype_named(dtype))
    if array.dtype == np.longdouble and "float64" in (dtype, *others):
        return rounded(array, np.dtype(np.float64))  # the reference has no more digits than that
    if array.dtype.name not in (dtype, *others):
        wanted = f"the bits of {dtype} as uint{bits}" if bits else dtype
        raise UnusableFile(
            f"{name} has dtype {array.dtype}; expected {' or '.join([wanted, *others])}"
        )
    return array
