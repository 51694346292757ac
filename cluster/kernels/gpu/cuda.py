"""The CUDA-only calls, each with a CPU fallback."""

import contextlib
import re
from collections.abc import Callable
from functools import cache

import torch

from cluster.errors import ConfigError

Work = Callable[[], object]


def find_device(name: str) -> torch.device:
    """The device "interpreter" is the CPU, standing in for a GPU."""
    if name in ("cpu", "interpreter"):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ConfigError(f"device should be 'cpu' or like 'cuda:0', not {name!r}")
    if (index := int(match[1] or 0)) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"there is no device {name}: torch sees {count} GPUs on this node")
    return torch.device("cuda", index)


def select(device: torch.device) -> None:
    """Keep pinned memory and collectives from opening a context on some other GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def has_bfloat16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def copy_in(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copy `source`, from any device, into `target`. A host-to-GPU copy is asynchronous."""
    if target.is_cuda and source.is_cpu:
        return target.copy_(source.to(target.dtype).contiguous().pin_memory(), non_blocking=True)
    return target.copy_(source)


def upload(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    return copy_in(torch.empty_like(source, device=device), source)


def finish(device: torch.device) -> None:
    """Wait for the work launched so far. This raises if an error has left the GPU unusable."""
    if device.type == "cuda":
        done = torch.cuda.Event(blocking=True)  # The thread sleeps, where a stream's wait spins.
        done.record(torch.cuda.current_stream(device))
        done.synchronize()


def beside_steps(
    device: torch.device, purpose: str = "links"
) -> contextlib.AbstractContextManager[object]:
    """Work launched under this neither waits for a step nor holds one up."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.stream(_stream(device, purpose))


def keep_for_step(tensor: torch.Tensor) -> None:
    """Keep the memory of a tensor made `beside_steps` until the step that reads it has ended."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def release_memory(device: torch.device) -> None:
    """Release torch's cached memory, so that one large allocation can use all of it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_bytes(work: Work, device: torch.device) -> int:
    """The peak GPU memory that `work` takes. On a CPU, run `work` and return 0."""
    if device.type != "cuda":
        work()
        return 0
    release_memory(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    work()
    return torch.cuda.max_memory_reserved(device) - before


@cache
def _stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Made once, since torch hands out only a few, and cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class Recorder:
    """Captures CUDA graphs that share their scratch memory, and so must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._stream, self._pool = _stream(device, "capture"), torch.cuda.graph_pool_handle()

    def capture(self, work: Work) -> Work:
        """Return a callable that replays `work` on the same memory. On a CPU, that is `work`."""
        if not self._on_gpu:
            return work
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        # A capture that fails does not restore the current stream. This outer block does.
        with torch.cuda.stream(self._stream):
            # Warm up: kernel compilation and cuBLAS's workspace allocation cannot be captured.
            work()
            # Other threads, such as a link's, stay free to use the device meanwhile.
            with torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            ):
                work()
        return graph.replay
