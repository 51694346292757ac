"""A short-lived actor that looks at one node, for the planner and for `stagecoach doctor`."""

import os
import platform
import socket
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import ray
from ray.actor import ActorHandle

from cluster import __version__
from cluster.checkpoint.source import ModelSource
from cluster.disk import caches
from cluster.kernels.gpu import toolchain
from cluster.plan.nodes import Link, Speed
from cluster.runtime.nodes import cgroups, memory, versions
from cluster.runtime.transport import net

_PACKAGES = ("ray", "torch", "transformers", "numba", "numpy")
_BULK_BYTES, _BULK_CALLS = 90_000, 24  # Small enough for Ray to carry inside the call.


class Resources(NamedTuple):
    cores: int
    memory_bytes: int
    gpu_name: str = ""
    gpu_memory_bytes: int = 0  # Of the fullest.


def cpu_resources() -> Resources:
    return Resources(cgroups.usable_cores(), memory.free_bytes())


def glance(cores: int, gpus: int) -> tuple[Resources, Speed | None]:
    """What is free, and the speed that so many cores or GPUs had when they were last timed."""
    versions.check_unchanged()
    stored = caches.read(_speed_file(cores, gpus))
    return Probe(gpus).resources(), msgspec.json.decode(stored, type=Speed) if stored else None


def _speed_file(cores: int, gpus: int) -> Path:
    """Machines may share a home folder."""
    return caches.folder("speeds") / f"{socket.gethostname()}-{0 if gpus else cores}-{gpus}.json"


class Probe:
    def __init__(self, gpus: int) -> None:
        self._gpus, self._threads = range(gpus), 0
        self._trial: Callable[[], Speed] | None = None
        self._listener: socket.socket | None = None

    def resources(self) -> Resources:
        if not self._gpus:
            return cpu_resources()
        import torch

        if torch.cuda.device_count() < len(self._gpus):
            raise RuntimeError("torch cannot use this node's GPUs: try --device cpu")
        free = min(torch.cuda.mem_get_info(index)[0] for index in self._gpus)
        name = torch.cuda.get_device_name(0)
        return cpu_resources()._replace(gpu_name=name, gpu_memory_bytes=free)

    def prepare(self, threads: int) -> None:
        from cluster.model.backends import microbench

        self._threads = threads
        self._trial = None if self._gpus else microbench.cpu_trial(threads)

    def speed(self) -> Speed:
        from cluster.model.backends import microbench

        speeds = [self._trial()] if self._trial else map(microbench.gpu_trial, self._gpus)
        slowest = min(speeds, key=lambda result: result.bytes_per_s)
        caches.write(_speed_file(self._threads, len(self._gpus)), msgspec.json.encode(slowest))
        return slowest

    def receive(self, payload: bytes) -> None:
        """The far end of `link`."""

    def link(self, other: "ActorHandle[Probe]", timeout_s: float) -> Link:
        """What an actor's call to `other` costs, one way."""

        def seconds(size: int, calls: int) -> float:
            start = time.perf_counter()
            ray.get([other.receive.remote(bytes(size)) for _ in range(calls)], timeout=timeout_s)
            return time.perf_counter() - start

        seconds(0, 1)  # Opens the connection.
        round_trip = statistics.median(seconds(0, 1) for _ in range(9))
        bulk = min(seconds(_BULK_BYTES, _BULK_CALLS) for _ in range(2))
        return Link(round_trip / 2, _BULK_BYTES * _BULK_CALLS / bulk)

    def versions(self) -> dict[str, str]:
        found = {"python": platform.python_version(), "stagecoach-serve": __version__}
        for package in _PACKAGES:
            try:
                found[package] = metadata.version(package).partition("+")[0]
            except metadata.PackageNotFoundError:
                found[package] = "none"
        return found

    def is_upgraded(self) -> bool:
        return versions.have_changed()

    def instructions(self) -> str:
        from cluster.kernels.cpu.base import simd
        from cluster.kernels.cpu.quantized import byte_products

        return f"{simd.NAME}, with integers by {byte_products.FORM}"

    def triton_needs(self) -> list[str]:
        return toolchain.missing()

    def niceness(self) -> int:
        """How far below Ray's own priority it runs its workers."""
        return psutil.Process().nice() - psutil.Process(os.getppid()).nice()

    def interface(self) -> str:
        chosen = os.environ.get("GLOO_SOCKET_IFNAME")
        return chosen or net.interface_of(ray.util.get_node_ip_address())

    def ports(self) -> dict[str, int]:
        """Open ports of each kind that this node's workers need others to reach."""
        me = psutil.Process()
        listening = [c.laddr.port for c in me.net_connections() if c.status == psutil.CONN_LISTEN]
        address = ray.util.get_node_ip_address()
        # Behind NAT, the node's address cannot be bound.
        self._listener = net.listen("0.0.0.0" if net.why_not_listen(address, 0) else address)
        return {"Ray worker": listening[0], "collective link": self._listener.getsockname()[1]}

    def why_not_connect(self, host: str, port: int, timeout_s: float) -> str | None:
        return net.why_not_connect(host, port, timeout_s)

    def check_model(self, source: ModelSource) -> None:
        source.check_access()
