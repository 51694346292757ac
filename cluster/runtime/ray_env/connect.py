"""Join the Ray that the user means, or start a private one."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from cluster.errors import ConfigError, PipelineError, one_line
from cluster.runtime.ray_env.local import private_ray
from cluster.runtime.transport.net import why_not_connect

ON_HEAD = {"node:__internal_head__": 0.001}
_CONNECT_TIMEOUT_S = 5

_lock = threading.Lock()
_stack = contextlib.ExitStack()
_users = 0
_address: str | None = None


def will_be_private(address: str | None) -> bool:
    return not ray.is_initialized() and _chosen(address) is None


@contextlib.contextmanager
def connected(
    address: str | None, private_variables: Mapping[str, str] | None = None
) -> Iterator[None]:
    """A process has one Ray. The last user to leave ends it, unless someone else began it."""
    global _users, _address
    with _lock:
        if not ray.is_initialized():
            _stack.close()
            _address = _chosen(address)
            _stack.enter_context(_without_rays_notices())
            _stack.enter_context(
                _joined(_address) if _address else private_ray(private_variables or {})
            )
        elif _users and address not in (None, "auto", _address or "local"):
            raise ConfigError(f"cannot join {address}: this process already uses another Ray")
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _stack.close()


def failure(error: BaseException) -> str:
    """Why a remote call failed, in one line and without Ray's wrapping."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return one_line(error.cause)
    if isinstance(error, ray.exceptions.GetTimeoutError | TimeoutError):
        return "it did not answer in time"
    if not isinstance(error, ray.exceptions.RayError):
        return one_line(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if getattr(error, "actor_init_failed", False):
        return lines[-1]
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error):
        return "its node ran out of memory"
    if isinstance(error, ray.exceptions.ActorDiedError):
        return "its node died" if "node has died" in str(error) else "its process died"
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "it cannot be reached"
    return lines[0] if lines else type(error).__name__


def on_node(node_id: str) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": node_id}}


def _chosen(address: str | None) -> str | None:
    address = address or os.environ.get("RAY_ADDRESS")  # A Ray job has this set.
    return None if address in ("", "local") else address


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        ray.shutdown()
        raise PipelineError(f"cannot join Ray at {address}: {one_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _without_rays_notices() -> Iterator[None]:
    """Ray prints several paragraphs to stdout for each lost worker. We say it in one line."""
    ray._private.worker._worker_logs_enabled = False
    try:
        yield
    finally:
        ray._private.worker._worker_logs_enabled = True


def _check_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit() or not host or int(port) > 65535:
        raise ConfigError(
            f"the Ray address should be 'auto' or the head's HOST:PORT, not '{address}' "
            "(from outside the cluster, use `ray job submit`)"
        )
    if reason := why_not_connect(host.strip("[]"), int(port), _CONNECT_TIMEOUT_S):
        raise PipelineError(f"no Ray answers at {address}: {reason}")
