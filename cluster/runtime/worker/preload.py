"""Importing this does all that a CPU worker can do before it is forked."""

import cluster.model.steps.cpu
import cluster.runtime.worker.actor
import cluster.runtime.worker.session  # noqa: F401
from cluster.kernels.cpu.base import jit
from cluster.runtime import saved_trace

saved_trace.prepare(None)
jit.prepare()
