"""Structured output: llguidance grammars, and the token masks that enforce them."""
