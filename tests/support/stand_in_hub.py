"""As much of the Hub's HTTP interface as a download uses, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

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
        self.sent = []  # Each file's name, and the byte from which it was sent.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests += 1
        for method, end in hub.outages:
            if self.command == method and path.endswith(end):
                hub.outages.remove((method, end))
                return self._reply(503)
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
        digest = hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1
        headers["ETag"] = f'"{digest(data).hexdigest()}"'
        first = int(re.sub(r"\D", "", self.headers["Range"] or "0"))
        if first:
            headers["Content-Range"] = f"bytes {first}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            hub.sent.append((name, first))
        return self._reply(206 if first else 200, data[first:], headers)

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Keeps the test's output clean."""
