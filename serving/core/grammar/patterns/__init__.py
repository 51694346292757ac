"""Rewrite a schema's `pattern` without look-aheads. In JSON, llguidance has no negation."""
