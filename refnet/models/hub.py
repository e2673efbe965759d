"""Fetching a model's files from the Hugging Face Hub, into the cache that transformers uses too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class Snapshot(NamedTuple):
    """The cache's folder for one commit of a model. It may hold only some of the model's files."""

    name: str
    folder: Path
    listed: frozenset[str]  # all the files of that commit, or none if the cache has no such list
    is_offline: bool

    def fetch(self, files: Sequence[str]) -> None:
        """Download those that the cache lacks. The caller reports one that the hub lacks too."""
        from huggingface_hub import errors, hf_hub_download

        for file in files:
            if (self.folder / file).is_file() or (self.listed and file not in self.listed):
                continue
            if self.is_offline:
                raise not_cached(f"{file} of {self.name!r}")
            with _one_line_errors(self.name), suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(self.name, file, revision=self.folder.name)


def from_extra(package: str, purpose: str) -> ModuleType:
    try:
        return import_module(package)
    except ImportError:
        remedy = 'install refnet with its models extra, as in pip install ".[models]"'
        raise ImportError(f"{purpose} needs {package}: {remedy}") from None


def not_cached(what: str) -> ConnectionError:
    return ConnectionError(
        f"{what} is not in the cache, and could not be downloaded from the hub. "
        "Load the model once with a network connection"
    )


def open_snapshot(name: str, files: Sequence[str]) -> Snapshot:
    """Download those of the files that the model has. If that fails, take what the cache holds."""
    hub = from_extra("huggingface_hub", f"{name!r} is not a folder, and the hub")
    from huggingface_hub import errors
    from huggingface_hub.utils import disable_progress_bars

    with _one_line_errors(name), disable_progress_bars():
        try:
            folder = Path(hub.snapshot_download(name, allow_patterns=list(files)))
            is_offline = hub.is_offline_mode()
        except Exception:  # The client's HTTP library raises kinds of its own.
            if not isinstance(cached := hub.try_to_load_from_cache(name, "config.json"), str):
                raise
            folder, is_offline = Path(cached).parent, True
    try:
        listed = [file.path for file in hub.get_cached_repo_tree(name, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:  # The files were downloaded one at a time.
        listed = []
    return Snapshot(name, folder, frozenset(listed), is_offline)


@contextmanager
def _one_line_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        expected = "a hub name such as 'distilbert/distilgpt2'"
        raise FileNotFoundError(f"{name!r} is neither a folder nor {expected}") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model on the hub that you may read. "
            "For a private or gated one, run: hf auth login"
        ) from error
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConnectionError(
            f"{name!r} is not a folder, is not in the cache, and could not be downloaded from the "
            f"hub. Check the name and the network ({reason})"
        ) from error
