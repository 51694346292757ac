"""Count what a decode step dispatches, with no GPU: `python -m benchmarks.gpu --audit`.

The steps really run, in Triton's interpreter, on small models of the published architectures.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.gpu.launches import Launch, intercepted
from benchmarks.gpu.models import NAMES, config_of, random_stage
from benchmarks.gpu.speed import WORKLOADS, Workload, median_seconds
from cluster.kernels.gpu import cuda
from cluster.model.backends.base import Wanted
from cluster.model.steps.cuda import GraphStep

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
_KERNELS = {"topk": 2}  # On CUDA it selects, and then sorts.
# On CUDA, each of these reads a value or a size from the device.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}
_WAITING |= {"unique_consecutive", "unique_dim", "repeat_interleave"}


class Dispatched(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches, self.waits = Counter[str](), 0

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        with self:  # A composite such as `reshape` launches a kernel only if one of its parts does.
            if (result := operation.decompose(*args, **options or {})) is not NotImplemented:
                return result
        name = operation.overloadpacket.__name__
        by_mask = name.startswith("index") and any(map(_has_mask, args))
        self.waits += name in _WAITING or by_mask
        if not (operation.is_view or name in _NO_KERNEL):
            self.launches[name] += _KERNELS.get(name, 1)
        return operation(*args, **options or {})

    def on_launch(self, launch: Launch) -> None:
        self.launches[launch.name] += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            launch.run()


def _has_mask(indices: Any) -> bool:
    return isinstance(indices, list) and torch.bool in (getattr(i, "dtype", 0) for i in indices)


class HostReads(TorchFunctionMode):
    """On a CPU these dispatch nothing, but on a GPU they wait."""

    def __init__(self, counts: Dispatched) -> None:
        super().__init__()
        self._counts, self._on_host = counts, list[torch.Tensor]()

    def __torch_function__(self, function, types, args=(), options=None):
        result = function(*args, **options or {})
        if function in (torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.numpy):
            self._counts.waits += not any(args[0] is tensor for tensor in self._on_host)
        if function is torch.Tensor.cpu:  # Another tensor, since here `cpu` returns the same one.
            self._on_host.append(result := result.detach())
        return result


@contextlib.contextmanager
def counted() -> Iterator[Dispatched]:
    counts = Dispatched()

    def finish(_: torch.device) -> None:
        counts.waits += 1

    finishing = mock.patch.object(cuda, "finish", finish)
    with finishing, intercepted(counts.on_launch), HostReads(counts), counts:
        yield counts


def decode_step(kind: str, quantize: str | None, layers: int) -> Dispatched:
    config = config_of(kind, tiny=True, num_hidden_layers=layers)
    stage = random_stage(config, "interpreter", 2, quantize=quantize, max_graph_seqs=2)
    chunks = Workload("", 2, 5, 1).chunks(config.vocab_size)
    step = stage.compiler.steps[0, layers]
    if not (isinstance(step, GraphStep) and step.covers(chunks, Wanted(logits=True))):
        raise RuntimeError("the step would not be a CUDA graph")
    with counted() as counts:  # On a CPU, replaying a graph dispatches all that it would hold.
        stage.step((0, layers), chunks, {})
    return counts


def count_launches() -> dict[str, Any]:
    """A layer's launches are those that a second layer adds. Of two precisions, the more count."""
    by_kernel, most, waits = {}, Counter[str](), 0
    for kind in NAMES:
        for quantize in None, "int4":
            one, two = (decode_step(kind, quantize, layers) for layers in (1, 2))
            by_kernel[f"{kind}, {quantize or 'bfloat16'}"] = layer = two.launches - one.launches
            most[kind], waits = max(most[kind], layer.total()), max(waits, two.waits)
    return {"launches_per_layer": most, "host_waits_per_step": waits, "launches": by_kernel}


def host_times() -> dict[str, float]:
    """A step's time on this processor, less the graph, whose replay is one call at any depth."""
    decodes = [work for work in WORKLOADS if work.tokens == 1]
    config = config_of("dense", tiny=True)
    blocks = max(work.streams * work.blocks for work in decodes)
    with mock.patch.object(cuda.Recorder, "capture", lambda *_: lambda: None):
        stage = random_stage(config, "interpreter", blocks)
    steps = {w.name: partial(stage.step, (0, 1), w.chunks(config.vocab_size), {}) for w in decodes}
    return {name: round(1e3 * median_seconds(step, 200), 3) for name, step in steps.items()}


def compiled(*arguments: str) -> list[dict[str, Any]]:
    """In another process, since Triton either interprets or compiles."""
    command = [sys.executable, "-m", "benchmarks.gpu.spills", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))


def main() -> None:
    report = count_launches() | {"host_ms_per_step": host_times()}
    kernels = compiled()
    report["architectures"] = sorted({kernel["architecture"] for kernel in kernels})
    report["kernels_compiled"] = len(kernels)
    report["spills"] = [kernel for kernel in kernels if kernel["spilled_bytes"]]
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
