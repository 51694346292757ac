"""Join the Ray that the user means, or start a private one."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping

import ray

from cluster.errors import ConfigError, PipelineError, one_line
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.local import private_ray
from cluster.runtime.transport.net import why_not_connect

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
    """A process has one Ray. The last `with` to exit ends it, unless the caller started it."""
    global _users, _address
    with _lock:
        if not ray.is_initialized():
            _stack.close()
            _address = _chosen(address)
            _stack.enter_context(compat.without_worker_notices())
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


def _check_reachable(address: str) -> None:
    """Fail at once, since Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit() or not host or int(port) > 65535:
        raise ConfigError(
            f"the Ray address should be 'auto' or the head's HOST:PORT, not '{address}' "
            "(from outside the cluster, use `ray job submit`)"
        )
    if reason := why_not_connect(host.strip("[]"), int(port), _CONNECT_TIMEOUT_S):
        raise PipelineError(f"no Ray answers at {address}: {reason}")
