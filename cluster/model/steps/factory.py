"""Choose the backend for a device, and the compiler of its steps."""

import torch

from cluster.model.backends.base import Backend
from cluster.model.spec import StageSpec
from cluster.model.steps.base import Compiler


def open_device(spec: StageSpec, stored: torch.dtype) -> tuple[Backend, type[Compiler]]:
    """Imports only what is asked for: a GPU needs no Numba, and a CPU no Triton."""
    if spec.device == "cpu":
        from cluster.model.backends.cpu import CpuBackend
        from cluster.model.steps.cpu import CpuCompiler

        return CpuBackend(spec.dtype, spec.threads, spec.kv_dtype, spec.activations), CpuCompiler
    from cluster.model.backends.cuda import CudaBackend
    from cluster.model.steps.cuda import CudaCompiler

    return CudaBackend(spec.device, spec.dtype, stored, spec.kv_dtype), CudaCompiler
