"""Compile the routines that are the same for all weights: `python -m tests.support.kernels`."""

import importlib
import inspect
import pkgutil

from numba.core.ccallback import CFunc

from cluster.kernels import cpu
from cluster.kernels.cpu.attention import attention_tile


def compile_general_routines():
    for found in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
        for _, function in inspect.getmembers(
            importlib.import_module(found.name), inspect.isfunction
        ):
            if function.__annotations__ == {"return": CFunc}:
                function()
    for routine in attention_tile.transposer, attention_tile.scorer, attention_tile.mixer:
        routine(4)  # For KV in float32.


if __name__ == "__main__":
    import cluster.runtime.worker.session  # noqa: F401  Its modules are compiled to bytecode too.

    compile_general_routines()
