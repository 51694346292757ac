"""GPU kernels: Triton attention and quantized matmuls, and torch matmuls. None blocks the host.

With `TRITON_INTERPRET=1` set before Triton is first imported, all of it runs on a CPU.
"""
