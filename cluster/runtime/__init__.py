"""A running pipeline: its workers on Ray, the links between them, and the control plane."""
