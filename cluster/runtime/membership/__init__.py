"""This machine as a member of a cluster that `stagecoach up`, `join` and `down` manage."""
