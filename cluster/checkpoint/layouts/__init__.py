"""The ways in which published checkpoints store quantized matrices: one `Layout` in each file."""
