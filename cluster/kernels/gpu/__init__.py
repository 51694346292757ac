"""Triton attention and torch's own matrix products. Nothing here waits for the device.

With `TRITON_INTERPRET=1` set before Triton is first imported, all of it runs on a CPU.
"""
