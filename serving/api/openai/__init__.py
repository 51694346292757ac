"""The OpenAI API: a thin layer over `serving.core.generation`."""
