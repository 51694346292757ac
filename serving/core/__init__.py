"""What every API shares: options, chat templates, grammars, text and generation."""
