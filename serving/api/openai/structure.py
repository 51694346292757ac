"""Map every way to request structured output onto `json_schema`, `regex` or `choice`."""

from typing import Any

from cluster.errors import RequestError
from serving.core.text.objects import as_object

_OPTIONS = {"json": "json_schema", "regex": "regex", "choice": "choice"}
_ANY_OBJECT = {"type": "object"}
_FORMAT_KEYS = {"type", "json_schema", "schema", "value", "name", "description", "strict"}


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
    """OpenAI puts the schema in `json_schema`, huggingface_hub in `value`, others in `schema`."""
    kind, wrapper = response_format.get("type"), response_format.get("json_schema")
    inner = wrapper.get("schema") if isinstance(wrapper, dict) else None
    places = inner, response_format.get("schema"), response_format.get("value")
    schemas = [_parsed(schema) for schema in places if schema is not None]
    if kind not in ("text", "json_object", "json_schema"):
        problem = "type should be text, json_object or json_schema"
    elif unknown := {k for k, v in response_format.items() if v is not None} - _FORMAT_KEYS:
        problem = f"{min(unknown):.40} is not supported"
    elif (wrapper and inner is None) or (kind == "json_schema" and not schemas):
        problem = "json_schema.schema should be a JSON schema"
    elif kind == "text" and any(schemas):
        problem = "type should be json_schema, since there is a schema"
    elif any(schema != schemas[0] for schema in schemas):
        problem = "json_schema, schema and value should not give different schemas"
    elif kind == "json_object" and not any(schemas):
        return [("json_schema", _ANY_OBJECT)]
    else:
        return [] if kind == "text" else [("json_schema", schemas[0])]
    raise RequestError(f"response_format.{problem}", "response_format")


def _parsed(schema: Any) -> Any:
    if (parsed := as_object(schema)) is None:
        raise RequestError("the schema should be a JSON object, or the text of one", "json_schema")
    return parsed
