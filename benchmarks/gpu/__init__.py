"""Checks and figures for a GPU machine with no network. See docs/gpu.md."""
