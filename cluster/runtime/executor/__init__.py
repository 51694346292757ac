"""Start workers, watch their heartbeats and join them into chains."""
