"""Learn how a model writes calls and reasoning, from what its template renders."""
