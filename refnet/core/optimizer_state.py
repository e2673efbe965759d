"""An optimiser's state on disk: a safetensors file, with tensors such as "fc.weight.exp_avg".

The rest of the state is JSON, in the file's metadata.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from refnet.core.weights import check_readable, open_weights, write_weights

SETTINGS = "optimizer"  # the key in the metadata


def write_state(path: Path, state_dict: Mapping[str, Any]) -> None:
    tensors = {
        f"{name}.{key}": array
        for name, arrays in state_dict["state"].items()
        for key, array in arrays.items()
    }
    settings = {key: value for key, value in state_dict.items() if key != "state"}
    write_weights(path, tensors, {SETTINGS: json.dumps(settings)})


@contextmanager
def open_state(owner: object, path: Path) -> Iterator[dict[str, Any]]:
    """A state dict whose arrays are still in the file, and can be read until the block ends."""
    with open_weights(path) as file:
        state: dict[str, dict[str, Any]] = {}
        try:
            state_dict = json.loads(file.metadata[SETTINGS]) | {"state": state}
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            about = f"{type(owner).__name__}: {str(path)!r}"
            raise ValueError(f"{about} is not a file that an optimiser's save wrote") from error
        for full_name, tensor in file.tensors.items():
            check_readable(full_name, tensor)
            name, _, key = full_name.rpartition(".")
            state.setdefault(name, {})[key] = tensor
        yield state_dict
