"""Clients send a schema, or a call's arguments, either as a JSON object or as its text."""

import json
from typing import Any

from serving.core.text.json_shape import MOST_OBJECTS, MOST_VALUES, JsonShape, most_containers


class ObjectReader:
    """JSON inside a string has escaped the body's limits, so one request's texts share a limit."""

    def __init__(self) -> None:
        self._size = self._objects = self._values = self._containers = 0

    def read(self, value: Any) -> dict[str, Any] | None:
        """None if it is neither an object nor the text of one, or would pass the limit."""
        if isinstance(value, str):
            shape = JsonShape(value.encode(errors="replace"))
            self._size += len(value)
            containers = most_containers(self._size) - self._containers
            if shape.excess(MOST_OBJECTS - self._objects, MOST_VALUES - self._values, containers):
                return None
            self._objects += shape.objects
            self._values += shape.values
            self._containers += shape.containers
            try:
                value = json.loads(value)
            except ValueError:
                return None
        return value if isinstance(value, dict) else None


def as_object(value: Any) -> dict[str, Any] | None:
    return ObjectReader().read(value)
