"""The Ray Serve deployment, its owner and its shutdown."""
