"""Read YAML and check it against a pydantic model, with errors of one line."""

import difflib
import re
import unicodedata
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, TypeVar

import pydantic
import yaml
from pydantic import BeforeValidator, Field, SecretStr
from pydantic_core import ErrorDetails

from cluster.errors import ConfigError

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


class Strict(pydantic.BaseModel):
    """A misspelt key is an error, not a setting silently ignored."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def listed(value: object) -> object:
    """Take `10,12` and a lone `10` as well as a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int) else value


def _fit_for_a_header(value: object) -> str:
    text = value.get_secret_value() if isinstance(value, SecretStr) else value
    if not isinstance(text, str):  # YAML reads 0123 as the number 83.
        raise ValueError("should be text: put it in quotes")
    if not re.fullmatch(r"[!-~]+", text := text.strip()):
        raise ValueError("should be one or more ASCII letters, digits or marks, with no spaces")
    return text


_SECRET_KEY = re.compile(r"api[-_]key")  # No error may quote its value.

Secret = Annotated[SecretStr, BeforeValidator(_fit_for_a_header)]
Whole = Annotated[int, BeforeValidator(_no_bool)]
Natural = Annotated[Whole, Field(ge=0)]
Count = Annotated[Whole, Field(ge=1)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(listed)]
Amount = Annotated[float, BeforeValidator(_no_bool), Field(ge=0)]
Positive = Annotated[Amount, Field(gt=0)]


def validated(
    kind: type[_Model], values: Mapping[str, object], origin: str | None = None
) -> _Model:
    """Build `kind`, or raise one line that names every bad key."""
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        problems = "; ".join(_explain(problem, kind) for problem in error.errors())
        raise ConfigError(f"{origin}: {problems}" if origin else problems) from None


def _explain(problem: ErrorDetails, kind: type[pydantic.BaseModel]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(problem["loc"][-1]), _keys(kind), n=1)
        return f"unknown key {key!r}" + (f" (did you mean '{close[0]}'?)" if close else "")
    if problem["type"] == "missing":
        return f"'{key}' is missing"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if _SECRET_KEY.match(key):
        return f"{key} {message}"
    return f"{key} {message}, not {problem['input']!r}" if key else message


def _keys(kind: type[pydantic.BaseModel]) -> set[str]:
    schema = kind.model_json_schema()
    parts = schema, *schema.get("$defs", {}).values()
    return {key for part in parts for key in part.get("properties", ())}


class _Loader(yaml.SafeLoader):
    """Reads dashes in top-level keys as underscores, and refuses a key that comes twice."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # A space of no width is dropped from either end of a word.
        self.buffer = re.sub(r"(?<![^\s:])\u200b+|\u200b+(?![^\s:\0])", "", self.buffer)

    def peek(self, index: int = 0) -> str:
        """Any space separates, as in text pasted from a page. Inside a value it stays as it is."""
        character = super().peek(index)
        return " " if unicodedata.category(character) == "Zs" else character

    def construct_document(self, node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            for key, _ in node.value:
                key.value = key.value.replace("-", "_") if key.id == "scalar" else key.value
        return super().construct_document(node)

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                problem = f"'{key.value}' is set twice"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: str) -> dict[str, object]:
    try:
        content = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, str(error.problem)
        before = (mark.buffer or "")[mark.pointer - mark.column : mark.pointer] if mark else ""
        if _SECRET_KEY.search(before):
            problem = "put the API key in single quotes"
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else '?'}: {problem}") from None
    except yaml.YAMLError as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text: {reason}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} should hold 'key: value' lines")
    return {str(key): value for key, value in content.items()}
