"""How much of this machine's memory counts as free for a plan."""

import psutil

from cluster.plan.nodes import USABLE_MEMORY
from cluster.runtime.nodes import cgroups
from cluster.runtime.ray_env import compat

_RAYS_THRESHOLD = 0.95  # Its default.
_UNDER_RAYS_LIMIT = 0.95  # A plan takes at most this share of what Ray would let it.


def free_bytes() -> int:
    """A plan takes `USABLE_MEMORY` of this, and then stays under every limit."""
    machine = psutil.virtual_memory()
    watched = cgroups.Memory(machine.total, machine.available)
    if (container := cgroups.root_memory()) and container.total_bytes <= machine.total:
        watched = container
    before_kills = watched.free_bytes - _kept_free_by_ray(watched.total_bytes)
    under_ray = before_kills * _UNDER_RAYS_LIMIT / USABLE_MEMORY
    return int(max(0, min(machine.available, cgroups.free_memory(), under_ray)))


def _kept_free_by_ray(total_bytes: int) -> float:
    """With less free than this, Ray kills workers, whoever uses the memory."""
    if not (psutil.LINUX and compat.setting("memory_monitor_refresh_ms", 1)):
        return 0
    by_share = total_bytes * (1 - compat.setting(compat.MEMORY_THRESHOLD, _RAYS_THRESHOLD))
    by_size = compat.setting("min_memory_free_bytes", -1)
    return by_share if by_size < 0 else min(by_share, by_size)
