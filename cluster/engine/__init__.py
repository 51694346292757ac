"""The scheduler and its KV block accounting. It has no clock and does no I/O."""
