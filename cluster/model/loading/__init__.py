"""From a checkpoint's tensors to one rank's weights."""
