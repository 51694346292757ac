"""Render a conversation as a prompt, and parse the answer into reasoning, text and tool calls."""
