"""The CUDA-only calls, each with a CPU fallback."""

from collections.abc import Callable
from functools import cache

import torch

Work = Callable[[], object]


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
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One capture stream per device, since cuBLAS keeps a workspace for every stream it sees."""
    return torch.cuda.Stream(device)


class Recorder:
    """Captures CUDA graphs that share their scratch memory, and so must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._stream, self._pool = _capture_stream(device), torch.cuda.graph_pool_handle()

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
