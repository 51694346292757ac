"""Replace parts of layers with fused kernels: recognised once, and tried on each device."""
