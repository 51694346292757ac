"""Compile the routines that are the same for all weights: `python -m tests.support.kernels`."""

import importlib
import inspect
import pkgutil

from numba.core.ccallback import CFunc

from cluster.kernels import cpu


def compile_general_routines():
    for found in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
        for _, function in inspect.getmembers(
            importlib.import_module(found.name), inspect.isfunction
        ):
            if function.__annotations__ == {"return": CFunc}:
                function()


if __name__ == "__main__":
    import cluster.runtime.worker.session  # noqa: F401  Its modules are compiled to bytecode too.

    compile_general_routines()
