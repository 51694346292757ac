"""For training runs: their checkpoints, gradients and recompute marks. No server loads it."""
