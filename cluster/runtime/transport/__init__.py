"""How batches, activations and results travel between processes."""
