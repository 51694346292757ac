"""Choose the backend for a device."""

import torch

from cluster.model.backends.base import Backend


def open_backend(
    device: str,
    dtype: str,
    stored: torch.dtype,
    threads: int,
    kv_dtype: str = "auto",
    activations: str = "auto",
) -> Backend:
    """Imports only the backend that is asked for: a GPU needs no Numba, and a CPU no Triton."""
    if device == "cpu":
        from cluster.model.backends.cpu import CpuBackend

        return CpuBackend(dtype, threads, kv_dtype, activations)
    from cluster.model.backends.cuda import CudaBackend

    return CudaBackend(device, dtype, stored, kv_dtype)
