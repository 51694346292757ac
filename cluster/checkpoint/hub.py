"""Questions to the Hub, and its failures in words."""

import errno
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from cluster.errors import ModelError, one_line

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


def small_files(name: str, revision: str | None, only_cached: bool = False) -> Path:
    """The folder of that commit in the Hub's cache, with all but the weights."""
    # Of what is in folders, only further chat templates are wanted.
    nested = [f"*/{pattern}" for pattern in SMALL_FILES if pattern != "*.jinja"]
    options = {"allow_patterns": SMALL_FILES, "ignore_patterns": nested}
    try:
        return Path(snapshot(name, revision, local_files_only=only_cached, **options))
    except Exception as error:
        raise ModelError(f"model '{name}' is not a folder, and {reason(error)}") from error


def cached_folder(name: str, commit: str) -> Path:
    """Where the files of that commit are, of which there may be none."""
    repository = "--".join(["models", *name.split("/")])
    return Path(constants.HF_HUB_CACHE, repository, "snapshots", commit)


def listing(name: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit and its files. Without the Hub, those that are in the cache."""
    folder = small_files(name, revision)
    folder.mkdir(parents=True, exist_ok=True)  # It may have no small files.
    try:
        return folder.name, huggingface_hub.HfApi().list_repo_files(name, revision=folder.name)
    except Exception as error:
        if not (cached := [os.path.relpath(path, folder) for path in folder.rglob("*.*")]):
            raise ModelError(f"cannot list the files of {name}: {reason(error)}") from error
        return folder.name, cached


def snapshot(name: str, revision: str | None, **options: Any) -> Any:
    from cluster.checkpoint.download import reporter, with_retries

    options |= {"revision": revision, "tqdm_class": reporter(lambda *_: None)}
    return with_retries(huggingface_hub.snapshot_download)(name, **options)


def reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HFValidationError):
        return "it is not a valid Hub id"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated on the Hub: accept its terms there and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the Hub has no such revision of it"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return (
                f"the Hub does not offer it (HTTP {status}): "
                "check the spelling, or set HF_TOKEN if it is private"
            )
        return f"the Hub answered HTTP {status}"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        cache = constants.HF_HUB_CACHE
        return f"the Hub's cache, {cache}, cannot be written: set HF_HOME to a folder that can"
    if constants.HF_HUB_OFFLINE:
        return "it is not in the local cache while HF_HUB_OFFLINE is set"
    return f"the download from the Hub failed ({one_line(error)})"
