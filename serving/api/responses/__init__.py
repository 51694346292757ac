"""OpenAI's Responses API, with nothing stored: a thin layer over `serving.core.generation`."""
