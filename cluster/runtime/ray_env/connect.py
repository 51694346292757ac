"""Join the Ray that the user means, or start a private one."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence

import ray

from cluster.errors import ConfigError, PipelineError, one_line
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.local import Prepared, prepared, private_ray
from cluster.runtime.transport import tls
from cluster.runtime.transport.net import why_not_connect

_CONNECT_TIMEOUT_S = 5
WORKERS = ("cluster.runtime.worker.preload",)  # What a private Ray imports once for all.

_lock = threading.Lock()
_stack = contextlib.ExitStack()
_users = 0
_address: str | None = None
_prepared: Prepared | None = None


def will_be_private(address: str | None) -> bool:
    return not ray.is_initialized() and _chosen(address) is None


@contextlib.contextmanager
def preparing(
    address: str | None, private_variables: Mapping[str, str], preload: Sequence[str] = WORKERS
) -> Iterator[None]:
    """If a `connected` inside this will start a private Ray, its slow imports begin now."""
    global _prepared
    with contextlib.ExitStack() as stack:
        if will_be_private(address):
            _prepared = stack.enter_context(prepared(private_variables, preload))
        try:
            yield
        finally:
            _prepared = None


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A process has one Ray. The last `with` to exit ends it, unless the caller started it."""
    global _users, _address
    with _lock:
        if not ray.is_initialized():
            _stack.close()
            with contextlib.ExitStack() as stack:
                stack.enter_context(compat.without_worker_notices())
                if tls.of_ray():
                    stack.callback(compat.skip_grpc_at_exit)
                if _address := _chosen(address):
                    if tls.of_ray() and _address.startswith(
                        "127.0.0.1:"
                    ):  # A machine that is alone.
                        stack.enter_context(compat.on_loopback())
                    stack.enter_context(_joined(_address))
                else:
                    ready = _prepared or stack.enter_context(prepared({}, WORKERS))
                    stack.enter_context(private_ray(ready))
                _stack.push(stack.pop_all())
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
