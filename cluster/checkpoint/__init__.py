"""Find a model's files, on disk or on the Hub, and read its tensors a piece at a time."""
