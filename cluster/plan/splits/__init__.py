"""Splits as users ask for them, before any node is known."""
