"""Real stages and kernels against Transformers and torch, without Ray."""
