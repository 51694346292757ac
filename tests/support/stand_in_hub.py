"""As much of the Hub's HTTP interface as a download uses, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants

REPO = "someone/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self, revisions):
        """`revisions` has a folder for each branch."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in revisions}
        self.folders = {self.commits[name]: Path(folder) for name, folder in revisions.items()}
        self.token = None  # With one, the repository is gated.
        self.requests = 0
        self.outages = []  # Each is a method and the end of a path, to be answered once with 503.
        self.limits = []  # The same with headers, to be answered once with 429.
        self.sent = []  # Each file that was sent to its end, and from which byte.


@contextlib.contextmanager
def serving_as_the_hub(revisions, scratch, monkeypatch):
    """This process then has an empty cache and no token."""
    with Hub(revisions) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(scratch / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(scratch / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests += 1
        for method, end in hub.outages:
            if self.command == method and path.endswith(end):
                hub.outages.remove((method, end))
                return self._reply(503)
        for method, end, headers in hub.limits:
            if self.command == method and path.endswith(end):
                hub.limits.remove((method, end, headers))
                return self._reply(429, headers=headers)
        route = re.fullmatch(
            rf"(?:/api/models)?/{REPO}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path
        )
        if not route:
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, name = route.groups()
        commit = hub.commits.get(revision or "main", revision)
        if commit not in hub.folders:
            return self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        paths = filter(Path.is_file, (folder := hub.folders[commit]).rglob("*"))
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        if kind == "resolve":
            return self._send_file(commit, name, files.get(name))
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._reply(200, json.dumps(listing if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def _send_file(self, commit, name, data):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        if data is None:
            return self._reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        digest = hashlib.sha256 if name.endswith((".safetensors", ".gguf")) else hashlib.sha1
        headers["ETag"] = f'"{digest(data).hexdigest()}"'
        first, last = (self.headers["Range"] or "bytes=0-").removeprefix("bytes=").split("-")
        first, end = int(first), min(int(last or len(data)) + 1, len(data))
        if is_part := bool(first or last):
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{len(data)}"
        if self.command == "GET" and not last:
            hub.sent.append((name, first))
        return self._reply(206 if is_part else 200, data[first:end], headers)

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Keeps the test's output clean."""
