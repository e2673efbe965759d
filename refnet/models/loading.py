"""From a hub name or a folder to a model. All is checked before the first weight is allocated."""

import os
import reprlib
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refnet._util.dtypes import compute_type
from refnet.core import checks
from refnet.core.checks import error_message
from refnet.core.initializers import shapes_only
from refnet.core.names import a_few
from refnet.core.parameters import copy_as
from refnet.core.weights import READABLE_TYPES, StoredTensor
from refnet.models import checkpoint, hub
from refnet.models.checkpoint import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    SMALL_FILES,
    VOCABULARY_FILES,
    WEIGHTS,
)
from refnet.models.config import Config
from refnet.models.gpt2 import GPT2
from refnet.models.llama import Llama
from refnet.models.pretrained import Pretrained
from refnet.models.resnet import ResNet

FAMILIES: dict[str, type[Pretrained]] = {f.model_type: f for f in (GPT2, Llama, ResNet)}

# Up to this size the model is built even if no tensor is as long, so that the error names a tensor.
ORDINARY_SIZE = 2**18

Stored = dict[str, StoredTensor]


def load_pretrained(name: str | os.PathLike[str], dtype: DTypeLike = "float32") -> Any:
    """A model in transformers' format, from a folder or else from the Hugging Face Hub.

    It is on the cpu back end, with its weights stored as `dtype` whatever the file has.
    """
    dtype = checks.storage_type(load_pretrained, dtype)
    folder, name = Path(name).expanduser(), os.fspath(name)
    if folder.is_file() or not name:
        expected = f"a hub name, or the folder that holds {CONFIG}"
        raise NotADirectoryError(error_message(load_pretrained, "name", f"is {name!r}", expected))
    snapshot, listed = None, frozenset[str]()
    needed = [file for file in SMALL_FILES if file not in VOCABULARY_FILES]
    if not folder.is_dir():
        if folder.is_absolute() or name.startswith("."):
            raise FileNotFoundError(f"{name!r} is not a folder")
        snapshot = hub.open_snapshot(name, [*needed, INDEX])
        folder, listed = snapshot.folder, snapshot.listed
    files = {
        file: (folder / file).read_bytes() for file in SMALL_FILES if (folder / file).is_file()
    }
    if CONFIG not in files:
        raise FileNotFoundError(_lacking(name, CONFIG, folder))
    settings = checkpoint.parse_json(CONFIG, files[CONFIG])
    family = _family(settings)
    config = family.config_type.from_json(settings)
    if ADAPTER_CONFIG in listed or (folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{name!r} has an {ADAPTER_CONFIG}, and refnet does not implement adapters. "
            "Merge it into the weights with PEFT's merge_and_unload, and save to another folder"
        )

    if snapshot:
        _fetch_weights(snapshot)
    shards = checkpoint.weight_files(folder)
    for shard in shards:
        if not (folder / shard).is_file():
            raise FileNotFoundError(_lacking(name, shard, folder, is_remote=snapshot is not None))
    with checkpoint.open_tensors(folder / shard for shard in shards) as stored:
        model = _build(family, config, stored, dtype)
    model.files, model.uncached_files = files, listed.intersection(needed).difference(files)
    return model


def _build(family: type[Pretrained], config: Config, stored: Stored, dtype: np.dtype) -> Pretrained:
    _check_sizes(config, stored)
    with shapes_only():
        model = family(**asdict(config))
    stored = _under_own_names(model, stored)
    _check_tensors(model, stored)
    for arrays, wanted in ((model._parameters(), dtype), (model._buffers(), compute_type(dtype))):
        for name, array in arrays.items():
            array.value = stored[name].read(partial(copy_as, model, name, dtype=wanted), wanted)
    return model


def _fetch_weights(snapshot: hub.Snapshot) -> None:
    """One file comes before shards, unless it cannot be downloaded and the cache has an index."""
    if WEIGHTS in snapshot.listed:
        try:
            snapshot.fetch([WEIGHTS])
        except ConnectionError:
            if not (snapshot.folder / INDEX).is_file():
                raise
    elif INDEX in snapshot.listed:
        snapshot.fetch([INDEX])
    snapshot.fetch(checkpoint.weight_files(snapshot.folder))


def _lacking(name: str, file: str, folder: Path, is_remote: bool = False) -> str:
    message = f"{name!r} has no {file}"
    if any(folder.glob("pytorch_model*.bin")) or (is_remote and file == WEIGHTS):
        message += (
            ". refnet never opens a pytorch_model.bin, since unpickling can run code. If you trust "
            "one, convert it to safetensors with transformers: load it with from_pretrained, as in "
            f"AutoModelForCausalLM.from_pretrained({name!r}), and call save_pretrained(folder)"
        )
    elif file == WEIGHTS and any(folder.glob("model-*-of-*.safetensors")):
        message += f", and its shards have no {INDEX}"
    return message


def _family(settings: dict[str, Any]) -> type[Pretrained]:
    model_type = checks.choice(load_pretrained, "model_type", settings.get("model_type"), FAMILIES)
    family, named = FAMILIES[model_type], settings.get("architectures") or []
    for architecture in named if isinstance(named, list) else [named]:
        checks.choice(load_pretrained, "the architecture", architecture, family.architectures)
    return family


def _check_sizes(config: Config, stored: Stored) -> None:
    """Refuse a size that the weights cannot have, before it makes the model slow to build.

    The model is first built without its arrays, and `_check_tensors` then compares each shape.
    """
    shapes = [tensor.shape for tensor in stored.values() if 0 not in tensor.shape]
    longest = max((size for shape in shapes for size in shape), default=0)
    for names, measure, limit, allowance, what in (
        (config.sizes, max, longest, ORDINARY_SIZE, "the longest axis of a tensor"),
        (config.block_counts, sum, len(shapes), 0, "the number of tensors"),
    ):
        for name in names:
            if measure(_entries(config, name)) > max(limit, allowance):
                got = f"is {reprlib.repr(getattr(config, name))} in {CONFIG}"
                expected = f"at most {limit}, which is {what} in the weights"
                raise ValueError(error_message(config, name, got, expected))


def _entries(config: Config, name: str) -> tuple[int, ...]:
    """A setting is a number, a number for each stage, or None."""
    value = getattr(config, name)
    return value if isinstance(value, tuple) else (value or 0,)


def _under_own_names(model: Pretrained, stored: Stored) -> Stored:
    """The tensors under the model's own names, without constants such as the causal mask.

    A file may leave the base's name out of each name, and may hold a tied weight twice.
    """
    known, tied, renamed = model._state(), model._tied_names(), Stored()
    for name, tensor in stored.items():
        if name.endswith(model.ignored_tensors):
            continue
        longer = f"{model.base_name}.{name}"
        own = longer if longer in known else tied.get(name, name)
        first = renamed.setdefault(own, tensor)
        if first is not tensor and not _are_equal(first, tensor):
            other = next(n for n, t in stored.items() if t is first) if name == own else name
            got = f"is stored twice with different values, once as {other!r}"
            expected = "one tensor, or tie_word_embeddings to be false"
            raise ValueError(error_message(model, repr(own), got, expected))
    return renamed


def _are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    is_readable = a.type_name in READABLE_TYPES and b.type_name in READABLE_TYPES
    return is_readable and a.shape == b.shape and all(map(np.array_equal, a.chunks(), b.chunks()))


def _check_tensors(model: Pretrained, stored: Stored) -> None:
    wanted, about = model._state(), type(model).__name__
    if missing := [name for name in wanted if name not in stored]:
        raise ValueError(f"{about}: the weights lack {a_few(missing)}, which {CONFIG} calls for")
    if unknown := [name for name in stored if name not in wanted]:
        raise ValueError(f"{about}: the weights have {a_few(unknown)}, which {CONFIG} leaves out")
    for name, parameter in wanted.items():
        tensor, shape = stored[name], parameter.value.shape
        if tensor.shape != shape:
            got = f"has shape {tensor.shape} in {checkpoint.file_of(tensor)}"
            lacking, config = set(shape) - set(tensor.shape), model.config
            settings = [size for size in config.sizes if lacking & set(_entries(config, size))]
            source = f"{' and '.join(settings)} in {CONFIG}" if settings else CONFIG
            raise ValueError(error_message(model, repr(name), got, f"{shape}, by {source}"))
        checks.choice(model, f"the dtype of {name!r}", tensor.type_name, READABLE_TYPES)
