"""Which layers go where. Pure functions over plain data."""
