"""Download one file into the Hub's cache, resuming any earlier process's partial download.

The Hub client alone would start over, since it uses a new temporary file for each attempt.
"""

import hashlib
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from cluster.errors import ModelError


def download(
    name: str, commit: str, filename: str, on_progress: Callable[[int, int], None]
) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(name, filename, revision=commit)
    if isinstance(cached, str):
        return Path(cached)
    if not constants.HF_HUB_OFFLINE:
        _fill_blob(name, commit, filename, on_progress)
    # The client finds the blob in place, and only links it into the snapshot.
    return Path(
        huggingface_hub.hf_hub_download(
            name, filename, revision=commit, tqdm_class=reporter(on_progress)
        )
    )


def _fill_blob(
    name: str, commit: str, filename: str, on_progress: Callable[[int, int], None]
) -> None:
    url = huggingface_hub.hf_hub_url(name, filename, revision=commit)
    remote = huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True)
    # A large file's ETag is its SHA-256. Without one, a resumed download could not be verified.
    if not remote.size or not re.fullmatch(r"[0-9a-f]{64}", remote.etag or ""):
        return
    if remote.size > constants.MAX_HTTP_DOWNLOAD_SIZE:  # Only the client's Xet path can get it.
        return
    blobs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "blobs")
    blobs.mkdir(parents=True, exist_ok=True)
    blob, partial = blobs / f"{remote.etag}", blobs / f"{remote.etag}.partial.incomplete"
    locks = Path(constants.HF_HUB_CACHE, ".locks", blobs.parent.name)
    locks.mkdir(parents=True, exist_ok=True)
    with FileLock(locks / f"{remote.etag}.lock"):  # Stages on one node may need the same file.
        if blob.exists():
            return
        with partial.open("ab") as file:
            if file.tell() < remote.size:
                http_get(
                    url, file, resume_size=file.tell(), headers=build_hf_headers(),
                    expected_size=remote.size, tqdm_class=reporter(on_progress),
                )  # fmt: skip
        with partial.open("rb") as written:
            digest = hashlib.file_digest(written, "sha256").hexdigest()
        if digest != remote.etag:
            partial.unlink()
            raise ModelError("it arrived damaged and was deleted, so try again")
        partial.rename(blob)
        on_progress(remote.size, remote.size)


def reporter(on_progress: Callable[[int, int], None]) -> Any:
    """A progress bar for the Hub client that draws nothing and calls `on_progress`."""

    class Reporter(tqdm):
        monitor_interval = 0  # Otherwise each such class starts a thread that never ends.

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            on_progress(int(self.n), int(self.total or 0))

    return Reporter
