"""Settings, from flags, keyword arguments or a YAML file."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
import yaml
from pydantic import BeforeValidator, Field

from cluster.errors import ConfigError

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(value: Any) -> Any:
    """Take `10,12` and a lone `10` as well as a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int) else value


Count = Annotated[int, BeforeValidator(_no_bool), Field(ge=1)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_listed), Field(min_length=1)]


class Settings(pydantic.BaseModel):
    """Each field is a YAML key, a keyword argument and, with dashes, a flag."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    model: str = Field(min_length=1, description="a Hub id or a folder")
    stages: Count | None = Field(None, description="number of pipeline stages (default 1)")
    layers: Counts | None = Field(None, description="layers on each stage, such as 10,12,10")
    link: Literal["ray"] = Field("ray", description="how activations travel between stages")
    device: Literal["auto", "cpu"] = Field("auto", description="where stages compute")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="precision of the weights in memory (auto: the checkpoint's)"
    )
    address: str | None = Field(None, description="Ray cluster to join (default: a private one)")
    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: Annotated[Count, Field(le=65535)] = Field(8000, description="port to listen on")
    served_model_name: str | None = Field(None, description="the model's name in the API")
    max_model_len: Count | None = Field(
        None, description="most tokens in a prompt and its answer (default: the model's)"
    )
    max_num_seqs: Count = Field(64, description="most requests running at once")
    max_num_batched_tokens: Count | None = Field(
        None, description="most tokens in one step (default: 64 a thread, up to 512)"
    )
    kv_cache_tokens: Count | None = Field(
        None, description="size of the KV pool (default: what memory allows)"
    )

    @pydantic.model_validator(mode="after")
    def _split_is_consistent(self) -> Self:
        if self.layers and self.stages not in (None, len(self.layers)):
            raise ValueError(f"stages is {self.stages} but layers lists {len(self.layers)} stages")
        return self

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model


def load_settings(model: str | os.PathLike[str], **overrides: Any) -> Settings:
    """`model` is a Hub id, a folder or a YAML file. Overrides that are None do not count."""
    model = os.fspath(model)
    given = {key: value for key, value in overrides.items() if value is not None}
    if not model.lower().endswith((".yaml", ".yml")) or os.path.isdir(model):
        return validated(Settings, {"model": model, **given})
    stored = {key: value for key, value in read_yaml(model).items() if value is not None}
    if given.keys() & {"stages", "layers"}:  # A new split replaces the file's whole split.
        stored = {key: value for key, value in stored.items() if key not in ("stages", "layers")}
    if isinstance(name := stored.get("model"), str) and not os.path.isdir(name):
        beside = Path(model).parent / name
        if name and beside.is_dir():
            stored["model"] = str(beside)
    return validated(Settings, stored | given, origin=model)


def validated(kind: type[_Model], values: Mapping[str, Any], origin: str | None = None) -> _Model:
    """Build `kind`, or raise one line that names every bad key."""
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        problems = "; ".join(_explain(problem, kind) for problem in error.errors())
        raise ConfigError(f"{origin}: {problems}" if origin else problems) from None


def _explain(problem: Any, kind: type[pydantic.BaseModel]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, kind.model_fields, n=1)
        return f"unknown key '{key}'" + (f" (did you mean '{close[0]}'?)" if close else "")
    if problem["type"] == "missing":
        return f"'{key}' is missing"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key} {message}, not {problem['input']!r}" if key else message


class _Loader(yaml.SafeLoader):
    """Reads dashes in top-level keys as underscores, and refuses a key that comes twice."""

    def construct_document(self, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            for key, _ in node.value:
                key.value = key.value.replace("-", "_") if key.id == "scalar" else key.value
        return super().construct_document(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is set twice", key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: str) -> dict[str, Any]:
    try:
        content = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ConfigError(f"{path}, line {line}: {error.problem}") from None
    except yaml.YAMLError as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text: {reason}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} should hold 'key: value' lines")
    return {str(key): value for key, value in content.items()}
