"""The files of a checkpoint in transformers' format: JSON, and weights in one file or in shards."""

import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from refnet._util.files import replace_files
from refnet.core.backends import Tensor
from refnet.core.weights import StoredTensor, open_safetensors, safetensors_pieces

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


@contextmanager
def open_tensors(paths: Iterable[Path]) -> Iterator[dict[str, StoredTensor]]:
    """The tensors of all the files, which can be read until the block ends."""
    tensors: dict[str, StoredTensor] = {}
    with ExitStack() as stack:
        for path in paths:
            for name, tensor in stack.enter_context(open_safetensors(path)).tensors.items():
                if name in tensors:
                    raise ValueError(
                        f"{name!r} is in both {file_of(tensors[name])} and {path.name}"
                    )
                tensors[name] = tensor
        yield tensors


def file_of(tensor: StoredTensor) -> str:
    return Path(tensor.file.name).name


def write_checkpoint(
    folder: Path, tensors: Mapping[str, Tensor], files: Mapping[str, bytes]
) -> None:
    """Write the weights and the small files, and delete whatever else an older model had there."""
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"{str(folder)!r} has an {ADAPTER_CONFIG}, and transformers would apply that adapter "
            "to the saved model. Choose another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    weights = safetensors_pieces(tensors, metadata={"format": "pt"})
    replace_files(folder, {WEIGHTS: weights, **files}, remove=_outdated_files(folder, files))


def _outdated_files(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """A tokenizer or an image processor that can serve the new model may be the user's only copy.

    So it stays, unless the model brings its own, with which it must not be mixed.
    """
    outdated = [GENERATION_CONFIG, INDEX]
    outdated += [path.name for path in folder.glob("model-?????-of-?????.safetensors")]
    with suppress(OSError, ValueError):  # There may be no index, or a broken one.
        outdated += _shards(folder)
    takes_other_input = _holds_another_kind_of_model(folder, parse_json(CONFIG, files[CONFIG]))
    for group in ((*TOKENIZER_FILES, CHAT_TEMPLATE), IMAGE_PROCESSOR_FILES):
        if takes_other_input or not files.keys().isdisjoint(group):
            outdated += group
    return outdated


def _holds_another_kind_of_model(folder: Path, config: Mapping[str, Any]) -> bool:
    try:
        old = parse_json(CONFIG, (folder / CONFIG).read_bytes())
    except (OSError, ValueError):
        return False
    return any(old.get(name) != config.get(name) for name in ("model_type", "vocab_size"))
