"""The HTTP dialects, the admin routes and the guards."""
