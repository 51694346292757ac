"""A private Ray that claims GPUs, so that plans, links and recovery take their GPU branches.

With no real GPU, stages run in Triton's interpreter and NCCL is `StrictNccl`. With too few, workers
share them. Workers import this file before they have chosen a GPU, so it must not import torch.
"""

import contextlib
import os
from functools import partial
from unittest import mock

import ray

from cluster.runtime.executor import ray_executor
from cluster.runtime.nodes import survey
from cluster.runtime.nodes.probe import Probe, Resources
from cluster.runtime.ray_env.connect import connected, preparing
from cluster.runtime.worker.actor import StageWorker

_REAL = "CLAIMED_GPUS_REAL"  # The ids of the real GPUs.
_VISIBLE = "CUDA_VISIBLE_DEVICES"


class ClaimingProbe(Probe):
    def resources(self):
        return Resources(2, 0, "a claimed GPU", 8 << 30)


class ClaimingWorker(StageWorker):
    def _import(self, is_gpu):
        if real := os.environ[_REAL].split():
            claimed = int(ray.get_gpu_ids()[0])
            os.environ[_VISIBLE] = real[claimed % len(real)]
            if claimed >= len(real):  # NCCL refuses two ranks on one GPU of one host.
                os.environ["NCCL_HOSTID"] = f"claimed-{claimed}"
        else:
            os.environ |= {_VISIBLE: "", "TRITON_INTERPRET": "1"}
            from tests.support.strict_nccl import stand_ins

            self._stand_ins = contextlib.ExitStack()
            self._stand_ins.enter_context(stand_ins())
        super()._import(is_gpu)


@contextlib.contextmanager
def claimed_gpus(count, real=0, **variables):
    ids = os.environ.get(_VISIBLE, ",".join(map(str, range(real)))).split(",")[:real]
    variables |= {_REAL: " ".join(ids), _VISIBLE: ",".join(map(str, range(count)))}
    with (
        mock.patch.object(ray, "init", partial(ray.init, num_gpus=count)),
        mock.patch.object(survey, "Probe", ClaimingProbe),
        mock.patch.object(ray_executor, "StageWorker", ClaimingWorker),
        preparing("local", variables),
        connected("local"),
    ):
        yield
