"""Every call that only works on a GPU, each beside what a CPU does in its place."""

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
    """Fill `target` from any device. From the host to a GPU, the copy is only queued."""
    if target.is_cuda and source.is_cpu:
        return target.copy_(source.to(target.dtype).contiguous().pin_memory(), non_blocking=True)
    return target.copy_(source)


def upload(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    return copy_in(torch.empty_like(source, device=device), source)


def release_memory(device: torch.device) -> None:
    """Give freed memory back, so that one large allocation can have all of it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that `work` takes from the GPU. A CPU does the work and counts none."""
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
    """Always the same one, since cuBLAS keeps a workspace for each stream it has met."""
    return torch.cuda.Stream(device)


class Recorder:
    """Captures CUDA graphs that share their scratch memory, and so must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._stream, self._pool = _capture_stream(device), torch.cuda.graph_pool_handle()

    def capture(self, work: Work) -> Work:
        """A call that repeats `work` on the same memory. On a CPU, that is `work` itself."""
        if not self._on_gpu:
            return work
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        # A capture that fails does not restore the current stream. This outer block does.
        with torch.cuda.stream(self._stream):
            work()  # Kernels compile and cuBLAS takes its workspace. Neither can be captured.
            # Other threads, such as a link's, stay free to use the device meanwhile.
            with torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            ):
                work()
        return graph.replay
