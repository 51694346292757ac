"""Triton attention and quantized products, and torch's own products. None waits for the device.

With `TRITON_INTERPRET=1` set before Triton is first imported, all of it runs on a CPU.
"""
