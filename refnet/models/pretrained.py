"""What the models that transformers also has share: a config, other files, and saving them all."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from refnet.core.backends import CPU
from refnet.core.checks import error_message
from refnet.core.inputs import as_numbers
from refnet.core.layer import Layer
from refnet.models.checkpoint import CONFIG, parse_json, to_json, write_checkpoint
from refnet.models.config import Config


class Pretrained(Layer):
    """A subclass is built as `cls(seed=None, **settings)`, and keeps the settings in `config`."""

    model_type: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]  # transformers' classes that load; the first is saved
    config_type: ClassVar[type[Config]]
    base_name: ClassVar[str]  # the child under the head. Some files leave it out of their names.
    ignored_tensors: ClassVar[tuple[str, ...]] = ()  # how the names of stored constants end
    without_counterpart: ClassVar[tuple[str, ...]] = ()  # modules that only transformers has

    config: Any
    files: Mapping[str, bytes] = {}  # the small files that came with the weights
    uncached_files: frozenset[str] = frozenset()  # those that the hub has, but could not supply

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the model's `files`, parsed. If it has no such file, the dict is empty."""
        if name in self.uncached_files:
            warnings.warn(
                f"the model's {name} is not in the cache, so its settings are not applied, as in "
                "transformers. Load the model once with a network connection",
                stacklevel=2,
            )
        return parse_json(name, self.files[name]) if name in self.files else {}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that transformers and `load_pretrained` open, with all of `files`.

        The files of an older model in that folder are deleted, and any others are left alone.
        """
        settings = self._settings()
        settings.pop("torch_dtype", None)  # the older name of "dtype"
        settings |= {
            "model_type": self.model_type,
            "architectures": self.architectures[:1],
            "dtype": str(self.dtype),
        }
        files = self._files_to_save() | {CONFIG: to_json(settings)}
        tensors = {name: held.value for name, held in self._state().items()}
        # PyTorch's batch norm has a count of its batches, which nothing reads.
        tensors |= {name: np.zeros((), np.int64) for name in self._unused_names()}
        write_checkpoint(Path(folder).expanduser(), tensors, files)
        # This is only a warning, because refusing to save would lose trained weights.
        if lacking := sorted(self.uncached_files.difference(files)):
            warnings.warn(
                f"the model was saved without its {', '.join(lacking)}, which the cache lacks. "
                f"Copy from the hub into {os.fspath(folder)!r} what you need",
                stacklevel=2,
            )

    def _settings(self) -> dict[str, Any]:
        """config.json as it came, brought up to date with `config`."""
        stored, current = self.read_json(CONFIG), asdict(self.config)
        # What the file left out stays out, since transformers ends a text only with a token that a
        # file states, and not with one that it assumes.
        for name, value in self.config.assumed.items():
            if stored and name not in stored and current[name] == value:
                del current[name]
        return stored | current

    def _files_to_save(self) -> dict[str, bytes]:
        return dict(self.files)

    def load_params(self, params: Mapping[str, ArrayLike]) -> None:
        """As for any layer. It also takes transformers' state dict, which repeats a tied weight."""
        for other, name in self._tied_names().items():
            if isinstance(params, Mapping) and other in params:
                params = dict(params)
                tied = as_numbers(self, repr(other), params.pop(other), CPU)
                own = as_numbers(self, repr(name), params.setdefault(name, tied), CPU)
                if not np.array_equal(own, tied, equal_nan=True):
                    got = "are tied, but were given different values"
                    expected = "the same for both, or only one"
                    raise ValueError(error_message(self, f"{name!r} and {other!r}", got, expected))
        super().load_params(params)

    def _tied_names(self) -> dict[str, str]:
        """For each name that a file may have for a tied weight, the name that it has here."""
        return {}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in asdict(self.config).items())
        return f"{type(self).__name__}({settings})"
