"""Request bodies. Null means absent, and unknown fields are ignored."""

from typing import Any

import pydantic
from pydantic import Field

from cluster.errors import RequestError
from serving.api.openai.structure import structure_of
from serving.core.generation import Chat, Prompt
from serving.core.options import MOST_BRANCHES, MOST_LOGPROBS, MOST_TOKEN_IDS, Options, as_integer

MOST_MESSAGES = 16_384

# Unsupported fields, each with the no-op values that are accepted anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "chat_template": (),
    "guided_grammar": (),
    "grammar": ("",),
    "ebnf": (),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
_LLAMA_CPP = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}  # Its names.
# Refused in `chat_template_kwargs`: they control Transformers itself, or replace the template.
_NOT_VARIABLES = {
    "chat_template", "conversation", "tokenize", "padding", "truncation", "max_length", "messages",
    "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "self",
}  # fmt: skip


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalized(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: _with_integers(value) for name, value in body.items() if value is not None}


def _with_integers(value: Any) -> Any:
    """Long lists of token ids are converted later, off the event loop."""
    is_short_list = isinstance(value, list) and len(value) <= MOST_TOKEN_IDS
    return list(map(as_integer, value)) if is_short_list else as_integer(value)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body, Options):
    model_config = pydantic.ConfigDict(extra="allow")

    model: str | None = None
    max_tokens: int | None = Field(None, ge=-1, description="-1 is the rest of the context.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: dict[str, Any] = {}
    structured_outputs: dict[str, Any] = {}
    guided_json: Any = Field(None, description="A JSON schema, or the text of one.")
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, max_length=MOST_BRANCHES)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_llama_cpp(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        renamed = {ours: body[name] for name, ours in _LLAMA_CPP.items() if name in body}
        return body | {name: one for name, one in renamed.items() if body.get(name) is None}

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def options(self) -> Options:
        return self._options()

    def _options(self, **changes: Any) -> Options:
        for name, value in (self.model_extra or {}).items():
            if value not in _NEUTRAL.get(name, (value,)):
                raise RequestError(f"{name} is not supported", name)
        guided = {
            "json": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
        }
        asked = structure_of(self.response_format, self.structured_outputs, guided)
        if len(asked) + len(self.structure) > 1:
            raise RequestError("ask for structured output in one way only", "response_format")
        changes |= asked
        values = {name: getattr(self, name) for name in Options.model_fields} | changes
        # As in llama.cpp, -1 stands for no limit, and for no seed.
        values |= {name: None for name in ("max_tokens", "seed") if values[name] == -1}
        return Options.checked(**values)


class CompletionBody(GenerationBody):
    prompt: Any = Field(description="Text or token ids, or a list of either.")
    max_tokens: int | None = Field(16, ge=-1)
    echo: bool = False

    def prompts(self) -> list[Prompt]:
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        if not {str, list}.issuperset(map(type, prompts)):
            raise RequestError("prompt should be text or token ids, or a list of either", "prompt")
        return prompts

    def options(self) -> Options:
        top = self.prompt_logprobs
        if self.echo and top is None and (self.logprobs is not None or not self.max_tokens):
            top = self.logprobs or 0
        return self._options(prompt_logprobs=top)


class Message(Body):
    model_config = pydantic.ConfigDict(extra="allow")

    role: str = Field(pattern="^(system|developer|user|assistant|tool|function)$")
    content: Any = Field("", description="Text, or a list of parts: text, images and files.")

    def as_dict(self) -> dict[str, Any]:
        return {**(self.model_extra or {}), "role": self.role, "content": self.content}


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = Field(None, description="True, unless continuing.")
    continue_final_message: bool = False

    def chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            problem = "continue_final_message and add_generation_prompt cannot both be true"
            raise RequestError(problem, "continue_final_message")
        variables = template_variables(self.chat_template_kwargs, self.continue_final_message)
        if self.add_generation_prompt is False:
            variables = {"add_generation_prompt": False} | variables
        return Chat([message.as_dict() for message in self.messages], variables)


def template_variables(given: dict[str, Any], is_continued: bool) -> dict[str, Any]:
    if refused := sorted(_NOT_VARIABLES & given.keys()):
        raise RequestError(f"{refused[0]} is not a template variable", "chat_template_kwargs")
    continued = {"add_generation_prompt": False, "continue_final_message": True}
    return (continued if is_continued else {}) | given


class ChatBody(Conversation, GenerationBody):
    model_config = pydantic.ConfigDict(extra="allow")

    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    def prompts(self) -> list[Prompt]:
        return [self.chat()]

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        newer = self.max_completion_tokens
        return self._options(
            max_tokens=self.max_tokens if newer is None else newer,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
