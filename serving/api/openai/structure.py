"""Map every way to request structured output onto `json_schema`, `regex` or `choice`."""

from typing import Any

from cluster.errors import RequestError
from serving.core.text.objects import as_object

_OPTIONS = {"json": "json_schema", "regex": "regex", "choice": "choice"}
_ANY_OBJECT = {"type": "object"}


def structure_of(
    response_format: dict[str, Any], structured_outputs: dict[str, Any], guided: dict[str, Any]
) -> list[tuple[str, Any]]:
    """Each option asked for, with its value. `guided` has the keys of `structured_outputs`."""
    asked = _from_format(response_format) if response_format else []
    for key, value in (*structured_outputs.items(), *guided.items()):
        if value is None or value is False:
            continue
        if key == "json_object":
            asked.append(("json_schema", _ANY_OBJECT))
        elif key in _OPTIONS:
            asked.append((_OPTIONS[key], _parsed(value) if key == "json" else value))
        elif key not in ("disable_any_whitespace", "disable_fallback"):  # Both are always on.
            message = f"structured_outputs.{key:.40} is not supported"
            raise RequestError(message, "structured_outputs")
    return asked


def _from_format(response_format: dict[str, Any]) -> list[tuple[str, Any]]:
    kind, wrapper = response_format.get("type"), response_format.get("json_schema")
    if kind == "text":
        return []
    if kind == "json_object":  # huggingface_hub sends a schema in this form.
        return [("json_schema", _parsed(response_format.get("value") or _ANY_OBJECT))]
    if kind != "json_schema":
        problem = "type should be text, json_object or json_schema"
    elif not isinstance(wrapper, dict) or not isinstance(wrapper.get("schema"), dict):
        problem = "json_schema.schema should be a JSON schema"
    else:
        return [("json_schema", wrapper["schema"])]
    raise RequestError(f"response_format.{problem}", "response_format")


def _parsed(schema: Any) -> Any:
    if (parsed := as_object(schema)) is None:
        raise RequestError("the schema should be a JSON object, or the text of one", "json_schema")
    return parsed
