"""Choose a plan for a model on some nodes."""
