"""Run `stagecoach serve` as a user would."""

import contextlib
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def served(
    *arguments: str,
    environment: Mapping[str, str] | None = None,
    port: int = 0,
    cwd: str | None = None,
) -> Iterator[int]:
    """Yields the port once the server is ready."""
    port = port or free_port()
    command = [sys.executable, "-m", "serving", "serve", *arguments, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment, cwd=cwd
        )
        try:
            if not any(line.startswith("Serving") for line in process.stdout or ()):
                log.seek(0)
                raise RuntimeError(f"the server did not start:\n{log.read()}")
            yield port
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()


@contextlib.contextmanager
def checkout_of(commit: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder
