"""Weights on disk: a safetensors file with a tensor for each parameter and buffer, by name."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from refnet._util.dtypes import FLOAT_TYPES, compute_type
from refnet._util.files import write_atomically

FORMAT_VERSION = "1"
READABLE_TYPES = {row.safetensors_name: row for row in FLOAT_TYPES.values()}


def write_weights(
    path: Path, params: Mapping[str, np.ndarray], metadata: Mapping[str, str] = {}
) -> None:
    tensors = {name: np.asarray(param, order="C") for name, param in params.items()}
    write_atomically(path, save(tensors, metadata={"refnet_format": FORMAT_VERSION, **metadata}))


def read_weights(owner: object, path: Path, skipped: Collection[str] = ()) -> dict[str, np.ndarray]:
    with _opened(owner, path) as (about, file):
        names = [name for name in list(file.keys()) if name not in skipped]
        for name in names:
            if (dtype := file.get_slice(name).get_dtype()) not in READABLE_TYPES:
                expected = f"one of {', '.join(READABLE_TYPES)}"
                raise TypeError(f"{about} has {name!r} as {dtype}; expected {expected}")
            # safetensors asks NumPy for "bfloat16", a name that ml_dtypes registers.
            import_module(READABLE_TYPES[dtype].library)
        return {name: file.get_tensor(name) for name in names}


def read_metadata(owner: object, path: Path) -> dict[str, str]:
    with _opened(owner, path) as (_, file):
        return file.metadata() or {}


@contextmanager
def _opened(owner: object, path: Path) -> Iterator[tuple[str, Any]]:
    """How an error about the file starts, and the open file.

    Files from other programs, such as PyTorch, have no version and are read as they are.
    """
    about = f"{type(owner).__name__}: {str(path)!r}"
    path.open("rb").close()  # for Python's own errors, which name the file
    try:
        with safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get("refnet_format", FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise ValueError(f"{about} has format {version!r}; a newer refnet wrote it")
            yield about, file
    except SafetensorError as error:
        raise ValueError(f"{about} is not a whole safetensors file ({error})") from error


def warn_if_rounded(
    owner: object, stored: Mapping[str, np.ndarray], params: Mapping[str, np.ndarray]
) -> None:
    for name, array in stored.items():
        param = params[name]
        if np.can_cast(array.dtype, param.dtype):
            continue
        # The two 16-bit types have many numbers in common, which need no warning.
        wider = array.dtype.itemsize > param.dtype.itemsize
        if wider or not np.array_equal(np.asarray(param), array, equal_nan=True):
            warnings.warn(
                f"{type(owner).__name__}: the file's {array.dtype} weights were rounded to "
                f"{param.dtype}; load into layer.astype(np.{compute_type(array.dtype)}) to keep "
                "every digit",
                stacklevel=3,
            )
            return
