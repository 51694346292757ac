"""The HTTP application: its dialects, admin routes and guards."""
