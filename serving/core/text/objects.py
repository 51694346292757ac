"""Clients send a schema, or a call's arguments, either as a JSON object or as its text."""

import json
from typing import Any


def as_object(value: Any) -> dict[str, Any] | None:
    """None if it is neither."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
