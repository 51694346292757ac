"""Numba kernels. Weights keep the checkpoint's precision and all arithmetic is float32.

Each output is summed in one order whatever the batch or the number of threads, so a
request's result does not depend on load.
"""
