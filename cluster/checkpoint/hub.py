"""Questions to the Hub, and its failures in words."""

import contextlib
import errno
import os
import re
from functools import cache, partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from cluster.checkpoint.identity import ADAPTER_CONFIG, INDEX_FILE, META_FILE, read_object
from cluster.checkpoint.retries import retried
from cluster.errors import ModelError, one_line

NOT_CACHED = "it is not in the local cache while HF_HUB_OFFLINE is set"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
# If a repository has one of these, its model answers otherwise without it.
_NEEDED = (
    "config.json", ADAPTER_CONFIG, INDEX_FILE, META_FILE, "hf_quant_config.json",
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)  # fmt: skip
_VOCABULARIES = "vocab.json", "merges.txt", "vocab.txt", "tekken.json", "*.model", "*.tiktoken"


def small_files(
    name: str, revision: str | None, only_cached: bool = False, are_needed: bool = True
) -> Path:
    """The folder of that commit in the Hub's cache, with all but the weights.

    Without the Hub, it may lack files that nothing reads.
    """
    # Of what is in folders, only further chat templates are wanted.
    nested = [f"*/{pattern}" for pattern in _SMALL_FILES if pattern != "*.jinja"]
    options = {"allow_patterns": _SMALL_FILES, "ignore_patterns": nested}
    try:
        return Path(snapshot(name, revision, local_files_only=only_cached, **options))
    except Exception as error:
        if not (folder := _partly_cached(error)):
            raise ModelError(f"model '{name}' is not a folder, and {reason(error)}") from error
        for pattern in _needed_in(folder) if are_needed else ():
            options["allow_patterns"] = [pattern]
            try:
                snapshot(name, folder.name, local_files_only=True, **options)
            except errors.LocalEntryNotFoundError:
                raise ModelError(f"cannot get {pattern} of {name}: {reason(error)}") from error
        return folder


def _partly_cached(error: Exception) -> Path | None:
    """The client knows that files are missing only if it has kept the repository's listing."""
    return Path(path) if (path := getattr(error, "snapshot_path", None)) else None


def _needed_in(folder: Path) -> list[str]:
    needed, stated = list(_NEEDED), {}
    with contextlib.suppress(ModelError):
        stated = read_object(folder / "tokenizer_config.json")
    if not (folder / "tokenizer.json").is_file():
        needed += _VOCABULARIES
    if "added_tokens_decoder" not in stated:
        needed += "special_tokens_map.json", "added_tokens.json"
    if "chat_template" not in stated and not (folder / "chat_template.jinja").is_file():
        needed.append("chat_template.json")
    return needed


def published_sha256(name: str, commit: str, filename: str) -> str | None:
    """What a weight file in the cache should hold. None if neither the cache nor the Hub says."""
    path = cached_folder(name, commit) / filename
    etag = path.readlink().name if is_blob(path) else _etag(name, commit, filename)
    return etag if etag and re.fullmatch(r"[0-9a-f]{64}", etag) else None


def offers(name: str, commit: str, filename: str) -> bool:
    """A gated repository lists files that it does not give."""
    return _etag(name, commit, filename) is not None


def is_blob(path: Path) -> bool:
    """The client links each file to one that is named by its digest, where links can be made."""
    return path.is_symlink() and path.readlink().parent.name == "blobs"


@cache
def _etag(name: str, commit: str, filename: str) -> str | None:
    with contextlib.suppress(Exception):  # It raises any kind without the Hub.
        url = huggingface_hub.hf_hub_url(name, filename, revision=commit)
        return huggingface_hub.get_hf_file_metadata(url).etag
    return None


def cached_folder(name: str, commit: str) -> Path:
    """Where the files of that commit are, of which there may be none."""
    repository = "--".join(["models", *name.split("/")])
    return Path(constants.HF_HUB_CACHE, repository, "snapshots", commit)


def listing(name: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit and its files. Without the Hub, those that are in the cache."""
    folder = small_files(name, revision, are_needed=False)
    folder.mkdir(parents=True, exist_ok=True)  # It may have no small files.
    cached = [os.path.relpath(path, folder) for path in folder.rglob("*.*")]
    ask = partial(huggingface_hub.HfApi().list_repo_files, name, revision=folder.name)
    try:
        # With weights at hand, a Hub that fails is not waited for.
        return folder.name, ask() if any(folder.rglob("*.gguf")) else retried(ask)
    except Exception as error:
        if not cached:
            raise ModelError(f"cannot list the files of {name}: {reason(error)}") from error
        return folder.name, cached


def snapshot(name: str, revision: str | None, **options: Any) -> Any:
    from cluster.checkpoint.download import reporter

    options |= {"revision": revision, "tqdm_class": reporter(lambda *_: None)}
    call = partial(huggingface_hub.snapshot_download, name, **options)
    return call() if options.get("local_files_only") else retried(call)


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
        return NOT_CACHED
    return f"the download from the Hub failed ({one_line(error)})"
