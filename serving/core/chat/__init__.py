"""A conversation into a prompt, and the answer into reasoning, text and tool calls."""
