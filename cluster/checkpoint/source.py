"""Where a model's files are: a folder, or one commit of a Hub repository."""

import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from cluster.errors import ModelError, one_line

# Called with the bytes done and the total bytes.
OnProgress = Callable[[int, int], None]

MODEL_FILE, META_FILE = "model.safetensors", "sharding_meta.json"
INDEX_FILE, _SHARD = "model.safetensors.index.json", "model*-of-*.safetensors"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_PICKLE = "pickle files, which can run code and are never loaded"
_OTHER_FORMATS = {
    "pytorch_model*.bin": _PICKLE, "*.pt": _PICKLE, "*.pth": _PICKLE,
    "*.gguf": "GGUF files, which are not read",
}  # fmt: skip


@dataclass(frozen=True)
class ModelSource:
    """Identifies the same files on every node. `commit` is None for a folder."""

    name: str
    commit: str | None
    # A job's working directory is unpacked at another path on each node.
    relative_name: str | None = None

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> "ModelSource":
        """`revision` is a branch, a tag or a commit of a Hub repository."""
        path = Path(model).expanduser()
        if path.is_dir() and revision:
            raise ModelError(f"{model} is a folder, so it has no revision {revision!r}")
        if path.is_dir():
            source = cls(str(path.absolute()), None, os.path.relpath(path))
        elif path.exists():
            raise ModelError(f"{model} is a file: give the model's folder, or a .yaml config")
        elif model.startswith((".", "~", os.sep)):
            raise ModelError(f"there is no folder {model}")
        else:
            path = _download_small_files(model, revision)
            source = cls(model, path.name)
        if not (path / "config.json").is_file():
            raise ModelError(f"{model} has no config.json, so it is not a Transformers model")
        if not source.commit and _lacks_index(os.listdir(path)):
            raise source.no_weights()
        return source

    def folder(self) -> Path:
        """A local folder with the config, the tokenizer and the index of the weights."""
        if self.commit:
            return _download_small_files(self.name, self.commit)
        if os.path.isdir(self.name):
            return Path(self.name)
        if self.relative_name and Path(self.relative_name, "config.json").is_file():
            return Path(self.relative_name)
        raise ModelError(f"there is no model in {self.name} on this node")

    def fetch(self, filename: str, on_progress: OnProgress | None = None) -> Path | None:
        """One file, downloaded if need be. None if the model has no such file."""
        if not self.commit:
            path = self.folder() / filename
            return path if path.is_file() else None
        from cluster.checkpoint.download import download  # A folder needs none of its libraries.

        try:
            return download(self.name, self.commit, filename, on_progress or (lambda *_: None))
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
            raise self.no_weights()
        try:
            files = _snapshot(
                self.name, self.commit, allow_patterns=["*.safetensors"], dry_run=True
            )
        except Exception as error:
            raise ModelError(f"cannot get the weights of {self.name}: {_reason(error)}") from error
        if not files:
            raise self.no_weights()

    def no_weights(self) -> ModelError:
        """The error for a model that has no safetensors file, naming what it has instead."""
        if not self.commit:
            names = os.listdir(self.folder())
        else:
            try:
                names = huggingface_hub.HfApi().list_repo_files(self.name, revision=self.commit)
            except Exception:  # The list would only have made the message more exact.
                names = []
        if _lacks_index(names):
            return ModelError(f"{self.name} has its weights in several files, but no {INDEX_FILE}")
        for name in sorted(names):
            for pattern, kind in _OTHER_FORMATS.items():
                if fnmatch(name, pattern):
                    return ModelError(
                        f"{self.name} has no safetensors weights, only {kind} ({name})"
                    )
        where = "" if self.commit else " on this node"
        return ModelError(f"{self.name} has no safetensors weights{where} (no model.safetensors)")


def _lacks_index(names: list[str]) -> bool:
    in_shards = any(fnmatch(name, _SHARD) for name in names)
    return in_shards and not {INDEX_FILE, "model.safetensors"} & set(names)


def _download_small_files(name: str, revision: str | None) -> Path:
    try:
        # Of what is in folders, only further chat templates are wanted.
        nested = [f"*/{pattern}" for pattern in _SMALL_FILES if pattern != "*.jinja"]
        return Path(_snapshot(name, revision, allow_patterns=_SMALL_FILES, ignore_patterns=nested))
    except Exception as error:
        raise ModelError(f"model '{name}' is not a folder, and {_reason(error)}") from error


def _snapshot(name: str, revision: str | None, **options: Any) -> Any:
    from cluster.checkpoint.download import reporter, with_retries

    options |= {"revision": revision, "tqdm_class": reporter(lambda *_: None)}
    return with_retries(huggingface_hub.snapshot_download)(name, **options)


def _reason(error: BaseException) -> str:
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, hub_errors.HFValidationError):
        return "it is not a valid Hub id"
    if isinstance(error, hub_errors.GatedRepoError):
        return "it is gated on the Hub: accept its terms there and set HF_TOKEN"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "the Hub has no such revision of it"
    if isinstance(error, hub_errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return (
                f"the Hub does not offer it (HTTP {status}): "
                "check the spelling, or set HF_TOKEN if it is private"
            )
        return f"the Hub answered HTTP {status}"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        cache = huggingface_hub.constants.HF_HUB_CACHE
        return f"the Hub's cache, {cache}, cannot be written: set HF_HOME to a folder that can"
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return "it is not in the local cache while HF_HUB_OFFLINE is set"
    return f"the download from the Hub failed ({one_line(error)})"
