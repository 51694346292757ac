"""Where our Ray actors and tasks run, and how their failures are put into words."""

import contextlib
import os
from collections.abc import Iterator

import ray

from cluster.config.parts import KEY_VARIABLE
from cluster.errors import PipelineError, one_line
from cluster.runtime.ray_env.compat import HEAD_RESOURCE

ON_HEAD = {HEAD_RESOURCE: 0.001}


def on_node(node_id: str) -> dict[str, object]:
    """Options that run an actor or a task on this node. Ray fails it if the node dies first."""
    return {"label_selector": {"ray.io/node-id": node_id}} | without_api_key()


def without_api_key() -> dict[str, object]:
    """Options that keep an actor or a task from inheriting the key from its job or its node."""
    # Only when needed, since a runtime environment makes a worker slower to start.
    is_set = os.environ.get(KEY_VARIABLE)
    return {"runtime_env": {"env_vars": {KEY_VARIABLE: ""}}} if is_set else {}


@contextlib.contextmanager
def ray_errors_as(kind: type[PipelineError]) -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise kind(failure(error)) from error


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
