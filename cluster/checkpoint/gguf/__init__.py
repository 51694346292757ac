"""GGUF files, read as the Transformers model that they hold."""
