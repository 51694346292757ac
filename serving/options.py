"""What a caller may ask of a generation, and what the model asks for when they do not."""

import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import pydantic
from pydantic import BeforeValidator, Field

from cluster.errors import ModelError, RequestError

MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS = 128, 20, 64

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


class Options(pydantic.BaseModel):
    """None takes the model's default. For `max_tokens`, that is the rest of the context."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[_Stop], BeforeValidator(_as_list)] = Field([], max_length=MOST_STOPS)
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except pydantic.ValidationError as error:
            raise explain(error.errors()) from None


def explain(problems: Any) -> RequestError:
    """Pydantic's first complaint, without the input, which may be huge."""
    problem = problems[0]
    place = [str(part) for part in problem["loc"] if part != "body"]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "json_invalid":
        return RequestError(f"the body is not valid JSON: {problem['ctx']['error']}")
    if problem["type"] == "extra_forbidden":
        message = "there is no such option"
    if place:
        return RequestError(f"{'.'.join(place)}: {message}", place[0])
    if problem["type"] == "value_error":
        return RequestError(message)
    return RequestError("the body should be a JSON object, sent as application/json")


class Defaults(NamedTuple):
    eos_ids: frozenset[int]
    samples: bool
    temperature: float
    top_p: float
    top_k: int

    @classmethod
    def read(cls, folder: Path, tokenizer_eos: int | None) -> "Defaults":
        stored, config = _read(folder / "generation_config.json"), _read(folder / "config.json")
        if isinstance(text := config.get("text_config"), dict):  # A multimodal model's.
            config = {key: value for key, value in text.items() if value is not None} | config
        eos = stored.get("eos_token_id", config.get("eos_token_id", tokenizer_eos))
        try:
            given = Options.checked(**{k: stored.get(k) for k in ("temperature", "top_p", "top_k")})
        except RequestError as error:
            raise ModelError(f"{folder / 'generation_config.json'}: {error}") from None
        return cls(
            frozenset(eos if isinstance(eos, list) else [] if eos is None else [eos]),
            bool(stored.get("do_sample")),
            1.0 if given.temperature is None else given.temperature,
            given.top_p or 1.0,
            given.top_k or 0,
        )


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a JSON object: {error}") from error
    return {key: value for key, value in stored.items() if value is not None}
