"""Join a Ray cluster, or start a private one."""
