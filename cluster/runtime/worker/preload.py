"""Importing this does all that a CPU worker can do before it is forked."""

from cluster.runtime.worker.actor import import_libraries

import_libraries(None, is_gpu=False)
