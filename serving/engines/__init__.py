"""An engine behind a port, and the client by which a front on any machine reaches it."""
