"""Triton kernels, each beside the module that launches it. No launch blocks the host.

With `TRITON_INTERPRET=1` set before Triton is first imported, all of it runs on a CPU.
"""
