"""Access control and request limits. Plain ASGI, since `BaseHTTPMiddleware` hides disconnects."""
