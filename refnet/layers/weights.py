"""Weights on disk: a safetensors file with one tensor for each parameter, under its name."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from refnet._files import write_atomically

FORMAT_VERSION = "1"


def write_weights(path: Path, params: Mapping[str, np.ndarray]) -> None:
    tensors = {name: np.asarray(param, order="C") for name, param in params.items()}
    write_atomically(path, save(tensors, metadata={"refnet_format": FORMAT_VERSION}))


def read_weights(owner: object, path: Path) -> dict[str, np.ndarray]:
    """Files from other programs, such as PyTorch, have no version and are read as they are."""
    about = f"{type(owner).__name__}: {str(path)!r}"
    path.open("rb").close()  # for Python's own errors, which name the file
    try:
        with safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get("refnet_format", FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise ValueError(f"{about} has format {version!r}; a newer refnet wrote it")
            names = list(file.keys())
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) not in ("F16", "F32", "F64"):
                    raise TypeError(f"{about} has {name!r} as {dtype}; expected F16, F32 or F64")
            return {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{about} is not a whole safetensors file ({error})") from error
