"""The OpenAI dialect: a thin layer over `serving.generation`."""
