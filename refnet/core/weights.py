"""Reading and writing safetensors files, a piece at a time.

Such a file is the length of its header in 8 bytes, the header in JSON, and then the numbers. The
safetensors library maps or copies the whole file, and may end the process if memory runs out. Here
every allocation is NumPy's or Python's, so lack of memory is a MemoryError.
"""

import json
import math
import os
import reprlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refnet._util.dtypes import FLOAT_TYPES, compute_type
from refnet._util.files import write_atomically
from refnet.core.backends import Tensor
from refnet.core.checks import Shape

FORMAT_VERSION = "1"
CHUNK = 2**18  # the elements that are read at a time
MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library
READABLE_TYPES = {row.safetensors_name: row for row in FLOAT_TYPES.values()}
TYPE_NAMES = {row.name: row.safetensors_name for row in FLOAT_TYPES.values()} | {"int64": "I64"}


def safetensors_pieces(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """A file's contents, for `write_atomically` or `replace_files`.

    A NumPy array is not copied, and arrays on the device are fetched one at a time.
    """
    # With the widest types first, each tensor starts at a multiple of the size of its elements.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.size * tensor.dtype.itemsize
        type_name = TYPE_NAMES[tensor.dtype.name]
        header[name] = {"dtype": type_name, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield np.asarray(tensors[name], order="C").reshape(-1).view(np.uint8).data


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in an open file."""

    file: BinaryIO
    offset: int
    shape: Shape
    type_name: str  # as safetensors writes it, such as "BF16"

    @property
    def dtype(self) -> np.dtype:
        """Only a tensor of one of the READABLE_TYPES has one."""
        return READABLE_TYPES[self.type_name].dtype

    def chunks(self) -> Iterator[np.ndarray]:
        """The elements in order. They are read and not mapped, since mapped pages stay resident."""
        size, dtype = math.prod(self.shape), self.dtype
        for start in range(0, size, CHUNK):
            length = min(CHUNK, size - start) * dtype.itemsize
            self.file.seek(self.offset + start * dtype.itemsize)
            if len(data := self.file.read(length)) != length:
                raise ValueError(f"{str(self.file.name)!r} was cut off while it was being read")
            yield np.frombuffer(data, dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.read(lambda chunk: chunk, dtype or self.dtype)

    def read(self, convert: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike) -> np.ndarray:
        """The whole tensor. Each chunk is converted by itself, so nothing is held twice."""
        array, start = np.empty(self.shape, dtype), 0
        for chunk in self.chunks():
            array.reshape(-1)[start : start + chunk.size] = convert(chunk)
            start += chunk.size
        return array


class StoredFile(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


@contextmanager
def open_safetensors(path: Path) -> Iterator[StoredFile]:
    """Read and check the header. The tensors can be read until the block ends.

    They all come from the file that was opened, even if a save replaces it meanwhile.
    """
    with path.open("rb") as file:
        try:
            stored = _read_header(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{str(path)!r} is not a whole safetensors file ({error})") from None
        yield stored


def _read_header(file: BinaryIO) -> StoredFile:
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise ValueError("its header is cut off, or too long")
    header = json.loads(file.read(length).decode())
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError("its metadata is not text")

    entries = sorted((_checked_entry(name, entry), name) for name, entry in header.items())
    tensors, position = {}, 0
    for (start, end, shape, type_name), name in entries:
        if start != position:
            raise ValueError(f"{reprlib.repr(name)} does not start where the tensor before it ends")
        tensors[name], position = StoredTensor(file, 8 + length + start, shape, type_name), end
    if 8 + length + position != size:
        raise ValueError(
            f"it has {size:,} bytes, and its header calls for {8 + length + position:,}"
        )
    return StoredFile(dict(sorted(tensors.items())), metadata)


def _checked_entry(name: str, entry: Any) -> tuple[int, int, Shape, str]:
    match entry:
        case {"dtype": str(type_name), "shape": [*shape], "data_offsets": [start, end]} if (
            len(shape) <= 64  # NumPy's limit
            and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end))
            and start <= end
        ):
            row = READABLE_TYPES.get(type_name)
            if row is None or end - start == math.prod(shape) * row.dtype.itemsize:
                return start, end, tuple(shape), type_name
    raise ValueError(f"the dtype, shape and offsets of {reprlib.repr(name)} do not fit together")


def write_weights(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] = {}
) -> None:
    """Write the file of a layer or an optimiser, which carries the version of refnet's format."""
    metadata = {"refnet_format": FORMAT_VERSION, **metadata}
    write_atomically(path, safetensors_pieces(tensors, metadata))


@contextmanager
def open_weights(path: Path) -> Iterator[StoredFile]:
    """Files from other programs, such as PyTorch, have no version and are read as they are."""
    with open_safetensors(path) as stored:
        if (version := stored.metadata.get("refnet_format", FORMAT_VERSION)) != FORMAT_VERSION:
            got = f"has format {reprlib.repr(version)}"
            raise ValueError(f"{str(path)!r} {got}; a newer refnet wrote it")
        yield stored


def check_readable(name: str, tensor: StoredTensor) -> None:
    if tensor.type_name not in READABLE_TYPES:
        got = f"has {name!r} as {repr(tensor.type_name[:20])[1:-1]}"
        expected = f"one of {', '.join(READABLE_TYPES)}"
        raise TypeError(f"{str(tensor.file.name)!r} {got}; expected {expected}")


def warn_if_rounded(
    owner: object, stored: Mapping[str, StoredTensor], params: Mapping[str, Tensor]
) -> None:
    for name, tensor in stored.items():
        if _is_rounded(tensor, dtype := params[name].dtype):
            warnings.warn(
                f"{type(owner).__name__}: the file's {tensor.dtype} weights were rounded to "
                f"{dtype}; load into layer.astype(np.{compute_type(tensor.dtype)}) to keep "
                "every digit",
                stacklevel=3,
            )
            return


def _is_rounded(tensor: StoredTensor, dtype: np.dtype) -> bool:
    if tensor.dtype == dtype or tensor.dtype.itemsize != dtype.itemsize:
        return tensor.dtype.itemsize > dtype.itemsize
    # The two 16-bit types have many numbers in common, which need no warning.
    return not all(np.array_equal(c.astype(dtype), c, equal_nan=True) for c in tensor.chunks())
