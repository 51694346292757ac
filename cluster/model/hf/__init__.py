"""The Transformers model: built without weights, traced, and rejected if unsupported."""
