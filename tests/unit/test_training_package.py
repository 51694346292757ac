"""`cluster.training` is loaded by those who ask for it, and by no process that serves."""

import subprocess
import sys

SERVES = """
import sys
import cluster.runtime.worker.preload, serving.deploy.preload
import serving.cli.commands.batch, serving.cli.commands.generate, serving.cli.commands.serve
from serving import LLM, build_app
from cluster import ConfigError, PipelineSchedule

print("cluster.model.layers.parallel" in sys.modules, "cluster.training" in sys.modules)
from cluster import RowParallelLinear
print("cluster.training" in sys.modules)
"""


def test_no_worker_or_server_loads_it():
    done = subprocess.run([sys.executable, "-c", SERVES], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False", "True"], done.stderr
