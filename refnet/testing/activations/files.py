"""Activations in a safetensors or .npz file, which another program wrote."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from refnet._util.dtypes import as_dtype


def read_activations(path: Path) -> dict[str, np.ndarray]:
    about = repr(str(path))
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".npz"):
        raise ValueError(
            f"{about} should end in .safetensors or .npz. Nothing is unpickled, so write PyTorch's "
            "tensors with safetensors.torch.save_file"
        )
    path.open("rb").close()  # for Python's own errors, which name the file
    as_dtype("bfloat16")  # safetensors asks NumPy for this name, which ml_dtypes registers
    try:
        return _read_npz(path) if suffix == ".npz" else _read_safetensors(path)
    except (
        *(SafetensorError, zipfile.BadZipFile, zlib.error, EOFError, ValueError),
        *(TypeError, AttributeError),  # from safetensors, for a type that NumPy lacks
    ) as error:
        raise ValueError(f"{about} is not a whole {suffix} file of numbers ({error})") from error


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    with safe_open(path, framework="numpy") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    """np.load would go by the contents, and advise unpickling whatever is not a zip file."""
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
        return dict(file)
