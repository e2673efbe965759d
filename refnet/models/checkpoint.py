"""The files of a checkpoint in transformers' format: JSON, and safetensors in one file or shards.

A safetensors file is the length of its header in 8 bytes, the header in JSON, and then the numbers.
"""

import json
import math
import os
import reprlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from refnet._util.dtypes import FLOAT_TYPES, as_dtype
from refnet.core.checks import Shape
from refnet.core.parameters import despite_interrupt

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
GENERATION_CONFIG, ADAPTER_CONFIG = "generation_config.json", "adapter_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"

# tokenizer.json has all that these have, so they are carried along but never downloaded.
VOCABULARY_FILES = ("vocab.json", "merges.txt", "tokenizer.model")
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, *VOCABULARY_FILES)
IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# All that belongs to a model, apart from its weights.
SMALL_FILES = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, CHAT_TEMPLATE, *IMAGE_PROCESSOR_FILES)

CHUNK = 2**20  # the elements that are read at a time
STORED_TYPES = {row.safetensors_name: row.name for row in FLOAT_TYPES.values()}


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    shape: Shape
    type_name: str  # as safetensors writes it, such as "BF16"

    def chunks(self) -> Iterator[np.ndarray]:
        """The elements in order. They are read and not mapped, since mapped pages stay resident."""
        size, dtype = math.prod(self.shape), as_dtype(STORED_TYPES[self.type_name])
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, size, CHUNK):
                count = min(CHUNK, size - start)
                yield np.frombuffer(file.read(count * dtype.itemsize), dtype, count)


def parse_json(name: str, contents: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{name} holds a {type(parsed).__name__}; expected a JSON object")
    return parsed


def to_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()


def weight_files(folder: Path) -> list[str]:
    """The names of the files with the weights. As in transformers, one file comes before shards."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [WEIGHTS]
    return _shards(folder)


def _shards(folder: Path) -> list[str]:
    shards = parse_json(INDEX, (folder / INDEX).read_bytes()).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{INDEX} has no weight_map; expected the file of each tensor")
    for name in shards.values():
        # A name may not lead out of the folder. A link may, since the hub's cache is made of them.
        is_plain = isinstance(name, str) and name.isprintable() and set(name).isdisjoint("/\\:")
        if not (is_plain and name.endswith(".safetensors")):
            expected = "the name of a .safetensors file in the same folder, and none outside it"
            raise ValueError(f"{INDEX} names {reprlib.repr(name)}; expected {expected}")
    return sorted(set(shards.values()))


def read_headers(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Where each tensor lies. None of them is read."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        with path.open("rb") as file:
            try:
                safe_open(path, "numpy")  # It checks the header against the length of the file.
            except SafetensorError as error:
                raise ValueError(
                    f"{str(path)!r} is cut off, or is not a safetensors file ({str(error)!r})"
                ) from None
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if name in tensors:
                raise ValueError(f"{name!r} is in both {tensors[name].path.name} and {path.name}")
            offset = 8 + length + entry["data_offsets"][0]
            tensors[name] = StoredTensor(path, offset, tuple(entry["shape"]), entry["dtype"])
    return tensors


def write_checkpoint(
    folder: Path, tensors: Mapping[str, np.ndarray], files: Mapping[str, bytes]
) -> None:
    """Every file is written in full before any replaces an old one, so a failure loses nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [WEIGHTS, *files]
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{str(folder / name)!r} is a folder; expected a file or none")
    with tempfile.TemporaryDirectory(prefix=".refnet-", dir=folder) as temporary:
        staged = Path(temporary)
        for name, contents in files.items():
            (staged / name).write_bytes(contents)
        try:
            save_file(dict(tensors), staged / WEIGHTS, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {str(folder / WEIGHTS)!r} ({error})") from None
        (staged / WEIGHTS).chmod((staged / CONFIG).stat().st_mode)  # safetensors makes it private
        for name in names:
            with (staged / name).open("rb+") as file:
                os.fsync(file.fileno())

        def commit() -> None:
            for name in names:
                if (staged / name).exists():
                    os.replace(staged / name, folder / name)

        despite_interrupt(commit)
    for outdated in (folder / INDEX, *folder.glob("model-?????-of-?????.safetensors")):
        outdated.unlink(missing_ok=True)
