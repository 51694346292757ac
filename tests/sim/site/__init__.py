"""Daemons, fronts and engines together, on machines any of which may be the head."""
