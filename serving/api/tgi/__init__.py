"""The Text Generation Inference API: a thin layer over `serving.core.generation`."""
