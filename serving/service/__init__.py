"""The processes that a member's daemon runs: its front, and on the head each listing's runner."""
