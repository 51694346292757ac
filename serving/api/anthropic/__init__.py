"""Anthropic's Messages API: a thin layer over `serving.core.generation`."""
