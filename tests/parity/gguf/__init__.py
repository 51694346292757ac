"""GGUF files, against Transformers on the same files."""
