"""The real scheduler and control plane, against fake workers, network and clock."""
