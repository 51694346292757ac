"""A request's generation options, and the model's defaults for them."""

import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import ErrorDetails

from cluster.checkpoint.identity import read_object
from cluster.engine_client import Steering
from cluster.errors import ModelError, RequestError
from cluster.messages import MOST_CHOICES, Sampling
from serving.core.tool_options import ToolRule, checked_choice, checked_tool

MOST_LOGPROBS, MOST_STOPS, MOST_TOKEN_IDS = 20, 64, 1024
MOST_BRANCHES, MOST_REGEX, MOST_JSON_BYTES = 4096, 8192, 256 << 10
MOST_TOOLS, MOST_TOOLS_BYTES = 512, 1 << 20
_MODELS_OWN = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
STRUCTURES = "json_schema", "regex", "choice"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


def as_integer(value: Any) -> Any:
    """JSON has one kind of number, so a client may write the integer 4 as 4.0."""
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


def _with_int_keys(value: Any) -> Any:
    """JSON's keys are strings."""
    if not isinstance(value, dict):
        return value
    if len(value) > MOST_TOKEN_IDS:
        raise ValueError(f"should have at most {MOST_TOKEN_IDS} items")
    if not all(re.fullmatch(r"-?[0-9]{1,18}", str(key)) for key in value):
        raise ValueError("its keys should be token ids")
    return {int(key): bias for key, bias in value.items()}


def _has_more_items(value: Any, most: int) -> bool:
    """Encoding a huge value only to measure it would hold up every stream."""
    level = [value]
    while level := [one for one in level if type(one) in (dict, list) and one]:
        if (most := most - sum(map(len, level))) < 0:
            return True
        level = [item for one in level for item in (one.values() if type(one) is dict else one)]
    return False


def _small(value: Any, most_bytes: int = MOST_JSON_BYTES) -> Any:
    try:
        is_large = _has_more_items(value, MOST_JSON_BYTES // 2) or (
            len(json.dumps(value, allow_nan=False, separators=(",", ":"))) > most_bytes
        )
    except (ValueError, TypeError, RecursionError):
        raise ValueError("should be plain JSON") from None
    if is_large:
        raise ValueError(f"should be at most {most_bytes} bytes of JSON")
    return value


Small = AfterValidator(_small)
SmallTools = AfterValidator(lambda tools: _small(tools, MOST_TOOLS_BYTES))
_Tool = Annotated[dict[str, Any], AfterValidator(checked_tool)]
_Branches = Annotated[list[str], Field(min_length=1, max_length=MOST_BRANCHES), Small]
_Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_with_int_keys)
]


class Options(pydantic.BaseModel):
    """None takes the model's default. For `max_tokens`, that is the rest of the context."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[_Stop], BeforeValidator(_as_list)] = Field([], max_length=MOST_STOPS)
    stop_token_ids: list[int] = Field([], max_length=MOST_TOKEN_IDS)
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float = Field(1.0, gt=0, le=1)
    min_tokens: int = Field(0, ge=0)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: _Biases = {}
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    json_schema: Annotated[dict[str, Any], Small] | None = None
    regex: str | None = Field(None, max_length=MOST_REGEX)
    choice: _Branches | None = None
    tools: Annotated[list[_Tool], Field(max_length=MOST_TOOLS), SmallTools] = []
    tool_choice: Annotated[Any, Small, AfterValidator(checked_choice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    cache_salt: str = Field("", max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63)

    @property
    def structure(self) -> list[str]:
        """The names of the options that constrain the answer's text."""
        return [name for name in STRUCTURES if getattr(self, name) is not None]

    @property
    def tool_rule(self) -> ToolRule:
        return ToolRule.of(self.tool_choice)

    @property
    def functions(self) -> list[dict[str, Any]]:
        """The functions that `tool_choice` lets the model call."""
        mode, names, _ = self.tool_rule
        functions = [tool["function"] for tool in self.tools if mode != "none"]
        return [one for one in functions if names is None or one["name"] in names]

    @classmethod
    def checked(cls, **values: Any) -> Self:
        try:
            made = cls(**{name: value for name, value in values.items() if value is not None})
        except pydantic.ValidationError as error:
            raise explain(error.errors()) from None
        made._check_together()
        return made

    def _check_together(self) -> None:
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            message = "max_tokens should be at least 1, unless the prompt is echoed or scored"
            raise RequestError(message, "max_tokens")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is above max_tokens, {self.max_tokens}", "min_tokens")
        if len(self.structure) > 1:
            raise RequestError(
                f"give only one of {' and '.join(self.structure)}", self.structure[1]
            )
        if len({tool["function"]["name"] for tool in self.tools}) < len(self.tools):
            raise RequestError("two tools have the same name", "tools")
        mode, names, _ = self.tool_rule
        if len(self.functions) < max(len(names or ()), mode == "required"):
            raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")


def explain(problems: Sequence[ErrorDetails]) -> RequestError:
    """Pydantic's first error, without the input, which may be huge."""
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
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppressed: tuple[int, ...] = ()

    @classmethod
    def read(cls, folder: Path, tokenizer_eos: int | None) -> "Defaults":
        stored, config = _read(folder / "generation_config.json"), _read(folder / "config.json")
        if isinstance(text := config.get("text_config"), dict):  # Multimodal models nest it.
            config = {key: value for key, value in text.items() if value is not None} | config
        eos = stored.get("eos_token_id", config.get("eos_token_id", []))
        # A config may name only the end of a document, where the tokenizer names that of a turn.
        eos_ids = [*(eos if isinstance(eos, list) else [eos]), tokenizer_eos]
        try:
            given = Options.checked(**{k: stored.get(k) for k in _MODELS_OWN})
        except RequestError as error:
            raise ModelError(f"{folder / 'generation_config.json'}: {error}") from None
        known = frozenset(token for token in eos_ids if token is not None)
        listed, size = stored.get("suppress_tokens"), config.get("vocab_size", 0)
        ids = listed if isinstance(listed, list) else []
        suppressed = tuple(token for token in ids if type(token) is int and 0 <= token < size)
        own = given.model_dump(exclude_unset=True)
        return cls(known, bool(stored.get("do_sample")), suppressed=suppressed, **own)

    def sampling(self, options: Options, choice: int) -> Sampling:
        return Sampling(
            self.temperature if options.temperature is None else options.temperature,
            options.top_p or self.top_p,
            max(0, self.top_k if options.top_k is None else options.top_k),
            secrets.randbits(62) if options.seed is None else options.seed,
            options.logprobs,
            choice=choice,
            typical_p=options.typical_p,
        )

    def steering(self, options: Options) -> Steering:
        return Steering(
            self.min_p if options.min_p is None else options.min_p,
            options.repetition_penalty or self.repetition_penalty,
            options.frequency_penalty,
            options.presence_penalty,
            dict.fromkeys(self.suppressed, -100.0) | options.logit_bias,
            options.min_tokens,
        )


def _read(path: Path) -> dict[str, Any]:
    stored = read_object(path) if path.is_file() else {}
    return {key: value for key, value in stored.items() if value is not None}
