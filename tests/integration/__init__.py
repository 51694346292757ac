"""Real Ray actors, HTTP and commands on this machine."""
