"""Read tool calls as models really write them, while they arrive."""
