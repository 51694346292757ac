"""Who may ask, and how much. Plain ASGI, since `BaseHTTPMiddleware` hides that a client left."""
