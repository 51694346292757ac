"""What every dialect shares: options, chat templates, grammars, text and generation."""
