"""This machine as a node of a Ray cluster that `stagecoach up`, `join` and `down` manage."""
