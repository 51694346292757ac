"""From an image's file to the pixels that a browser would show on a white page."""
