"""Answer an OpenAI Batch file. The output is all that a run needs to resume."""
