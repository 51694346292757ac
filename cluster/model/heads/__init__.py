"""What the last stage makes of the last range's output."""
