"""Structured output: llguidance grammars, and the masks that hold the sampler to them."""
