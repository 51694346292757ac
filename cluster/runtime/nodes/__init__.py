"""Which nodes there are, what they have free and how fast they are."""
