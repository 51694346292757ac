"""Download one file into the Hub's cache, resuming any earlier process's partial download.

The Hub client alone would start over, since it uses a new temporary file for each attempt. Files
that it can get by Xet are left to it, since that is several times as fast.
"""

import contextlib
import io
import os
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import http_get, is_xet_available, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers, get_session, hf_raise_for_status
from tqdm import tqdm

from cluster.checkpoint.retries import Say, retried
from cluster.disk import digests, memo
from cluster.disk.digests import OnProgress
from cluster.errors import ModelError


def download(name: str, commit: str, filename: str, on_progress: OnProgress, say: Say) -> Path:
    return retried(lambda: _download(name, commit, filename, on_progress), say)


def _download(name: str, commit: str, filename: str, on_progress: OnProgress) -> Path:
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


def _fill_blob(name: str, commit: str, filename: str, on_progress: OnProgress) -> None:
    url = huggingface_hub.hf_hub_url(name, filename, revision=commit)
    remote = huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True)
    # A large file's ETag is its SHA-256. Without one, a resumed download could not be verified.
    if not remote.size or not re.fullmatch(r"[0-9a-f]{64}", remote.etag or ""):
        return
    by_xet = remote.xet_file_data and is_xet_available()
    if by_xet or remote.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    blobs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "blobs")
    blobs.mkdir(parents=True, exist_ok=True)
    blob, partial = blobs / f"{remote.etag}", blobs / f"{remote.etag}.partial.incomplete"
    locks = Path(constants.HF_HUB_CACHE, ".locks", blobs.parent.name)
    locks.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(locks / f"{remote.etag}.lock"):  # Several stages may need the same file.
        if blob.exists():
            return
        # Over NFS the lock may not hold. Without O_APPEND, two writers put each byte in one place.
        with open(os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            if (done := file.seek(0, os.SEEK_END)) < remote.size:
                http_get(
                    url, file, resume_size=done, headers=build_hf_headers(),
                    expected_size=remote.size, tqdm_class=reporter(on_progress),
                )  # fmt: skip
            file.flush()
            if digests.of_file(file.fileno(), "sha256") != remote.etag:
                partial.unlink(missing_ok=True)
                raise ModelError("it arrived damaged and was deleted, so try again")
            with contextlib.suppress(FileNotFoundError):  # The other writer has finished.
                partial.rename(blob)
                memo.remember(blob, file, "sha256", str(remote.etag))
        on_progress(remote.size, remote.size)


def reporter(on_progress: OnProgress) -> type[tqdm]:
    """A progress bar for the Hub client that draws nothing and calls `on_progress`."""

    class Reporter(tqdm):
        monitor_interval = 0  # Otherwise each such class starts a thread that never ends.

        def __init__(self, *args: object, **options: object) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: object, **options: object) -> None:
            on_progress(int(self.n), int(self.total or 0))

    return Reporter


def read_range(
    name: str, commit: str, filename: str, offset: int, length: int
) -> tuple[bytes, int]:
    """Up to `length` bytes of a file, and its whole size."""
    url = huggingface_hub.hf_hub_url(name, filename, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}"}

    def read() -> tuple[bytes, int]:
        with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
            hf_raise_for_status(response)
            if "Content-Range" not in response.headers:
                raise ModelError("the server does not send parts of files")
            return response.read(), int(response.headers["Content-Range"].rpartition("/")[2])

    return retried(read)
