"""Generate from Python."""

import atexit
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import ray

from cluster.config import load_settings
from cluster.engine_status import Description
from cluster.errors import RequestError
from cluster.messages import Sample
from cluster.plan.splits.schedule import PipelineSchedule
from cluster.runtime.model_info import inspect_model
from cluster.runtime.ray_env import compat
from serving.core.generation import Chat, Prompt
from serving.core.options import Options
from serving.local import LocalPipeline
from serving.member import is_own_cluster, own_ray

_replaced: dict[str, str | None] = {}  # Ray's variables, as they were before the cluster's.

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Completion:
    """`finish_reason` is "stop", "length" or "tool_calls". Logprobs are None unless asked for."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: str
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None  # From the prompt's second token on.
    prompt_top_logprobs: list[dict[int, float]] | None = None
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # As a history takes them.


class LLM:
    """A running pipeline. `model` is a Hub id, a folder or a YAML file; the rest are settings."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        if isinstance(schedule := settings.get("schedule"), PipelineSchedule):
            settings["schedule"] = schedule.assignments
        chosen = load_settings(model, **settings)
        info = inspect_model(chosen)
        try:
            chosen = chosen.updated(address=_ray_address(chosen.cluster.address))
            self._local = LocalPipeline(info, chosen, lambda _: None)
        finally:
            _forget_unused_cluster()
        atexit.register(self.close)

    def generate(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], **options: Any
    ) -> list[Completion]:
        """Continue one prompt or several, each text or token ids. Results keep their order."""
        given: Any = prompts
        several = isinstance(given, list | tuple) and not (given and isinstance(given[0], int))
        listed = list(given) if several else [given]
        if not all(isinstance(prompt, str | list | tuple) for prompt in listed):
            raise RequestError("a prompt should be text or a list of token ids", "prompt")
        return self._complete(listed, options)

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> list[Completion]:
        """Answer one conversation or several, through the model's chat template."""
        given: Any = messages
        several = isinstance(given, list | tuple) and given and not isinstance(given[0], Mapping)
        listed = list(given) if several else [given]
        for chat in listed:
            if not isinstance(chat, list | tuple) or not chat or not all(map(_is_message, chat)):
                raise RequestError("messages should be dicts with a role and text", "messages")
        variables = options.pop("chat_template_kwargs", None) or {}
        return self._complete([Chat(chat, variables) for chat in listed], options)

    def describe(self) -> Description:
        """The split and its state, as `GET /v1/pipeline` gives them."""
        return self._local.pipeline.describe()

    def close(self) -> None:
        """End the stages, and Ray too if it was started for them."""
        atexit.unregister(self.close)
        self._local.close()
        _forget_unused_cluster()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, prompts: Sequence[Prompt], given: dict[str, Any]) -> list[Completion]:
        options = Options.checked(**given)
        generation = self._local.prepare(prompts, options)
        return [
            Completion(
                piece.text,
                piece.token_ids,
                generation.prompt_of(piece.index),
                str(piece.finish_reason),
                *_logprobs(piece.samples, options.logprobs),
                *_logprobs(piece.prompt_samples, options.prompt_logprobs),
                piece.reasoning,
                [call.as_json() for call in piece.tool_calls],
            )
            for piece in self._local.run(generation.whole())
        ]


def _ray_address(address: str | None) -> str | None:
    """A member uses its cluster, as the commands do, unless the script has started Ray itself."""
    if (ray.is_initialized() and not _replaced) or not is_own_cluster(address):
        return address
    if not ray.is_initialized():
        _, variables = own_ray()
        _replaced.update({name: os.environ.get(name) for name in variables})
        os.environ.update(variables)
        compat.read_variables_again()
    return os.environ["RAY_ADDRESS"]


def _forget_unused_cluster() -> None:
    """The next `LLM` may use another Ray, or the same cluster under another head."""
    if _replaced and not ray.is_initialized():
        while _replaced:
            name, value = _replaced.popitem()
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
        compat.read_variables_again()


def _logprobs(
    samples: list[Sample], asked: int | None
) -> tuple[list[float] | None, list[dict[int, float]] | None]:
    if asked is None:
        return None, None
    return [sample.logprob or 0.0 for sample in samples], [dict(sample.top) for sample in samples]


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        return False
    content = value.get("content")
    return isinstance(content, str | list) or (content is None and bool(value.get("tool_calls")))
