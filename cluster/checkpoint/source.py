"""Where a model's files are: a folder, or one commit of a Hub repository."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from cluster.errors import ModelError, one_line

# Called with bytes done and bytes in all.
OnProgress = Callable[[int, int], None]

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


@dataclass(frozen=True)
class ModelSource:
    """Means the same files on every node. `commit` is None for a folder."""

    name: str
    commit: str | None
    # A job's working directory is unpacked at another path on each node.
    relative_name: str | None = None

    @classmethod
    def find(cls, model: str) -> "ModelSource":
        path = Path(model).expanduser()
        if path.is_dir():
            source = cls(str(path.absolute()), None, os.path.relpath(path))
        elif path.exists():
            raise ModelError(f"{model} is a file: give the model's folder, or a .yaml config")
        elif model.startswith((".", "~", os.sep)):
            raise ModelError(f"there is no folder {model}")
        else:
            path = _download_small_files(model, None)
            source = cls(model, path.name)
        if not (path / "config.json").is_file():
            raise ModelError(f"{model} has no config.json, so it is not a Transformers model")
        return source

    def folder(self) -> Path:
        """A local folder with the config, the tokenizer and the index of the weights."""
        if self.commit:
            return _download_small_files(self.name, self.commit)
        for name in (self.name, self.relative_name):
            if name and Path(name, "config.json").is_file():
                return Path(name)
        raise ModelError(f"there is no model in {self.name} on this node")

    def fetch(self, filename: str, on_progress: OnProgress | None = None) -> Path | None:
        """One file, downloaded if need be. None if the model has no such file."""
        if not self.commit:
            path = self.folder() / filename
            return path if path.is_file() else None
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, filename, revision=self.commit, tqdm_class=_reporter(on_progress)
                )
            )
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise ModelError(f"cannot get {filename} of {self.name}: {_reason(error)}") from error

    def check_access(self) -> None:
        """Raises unless this node could get the weights. It downloads none of them."""
        folder = self.folder()
        if any(folder.glob("*.safetensors")) or any(folder.glob("rank_*/*.safetensors")):
            return
        if not self.commit:
            raise ModelError(f"{self.name} has no safetensors weights on this node")
        try:
            huggingface_hub.snapshot_download(
                self.name, revision=self.commit, allow_patterns=["*.safetensors"], dry_run=True,
                tqdm_class=_reporter(None),
            )  # fmt: skip
        except Exception as error:
            raise ModelError(f"cannot get the weights of {self.name}: {_reason(error)}") from error


def _download_small_files(name: str, revision: str | None) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=_SMALL_FILES,
                ignore_patterns=["*/*"],
                tqdm_class=_reporter(None),
            )
        )
    except Exception as error:
        raise ModelError(f"model '{name}' is not a folder, and {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, hub_errors.HFValidationError):
        return "it is not a valid Hub id"
    if isinstance(error, hub_errors.GatedRepoError):
        return "it is gated on the Hub: accept its terms there and set HF_TOKEN"
    if isinstance(error, hub_errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return (
                f"the Hub does not offer it (HTTP {status}): "
                "check the spelling, or set HF_TOKEN if it is private"
            )
        return f"the Hub answered HTTP {status}"
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return "it is not in the local cache while HF_HUB_OFFLINE is set"
    return f"the download from the Hub failed ({one_line(error)})"


def _reporter(on_progress: OnProgress | None) -> Any:
    """A progress bar for the Hub client that draws nothing and calls `on_progress`."""

    class Reporter(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            if on_progress:
                on_progress(int(self.n), int(self.total or 0))

    return Reporter
