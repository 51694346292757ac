"""Generate from Python."""

import atexit
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from cluster.config import load_settings
from cluster.errors import RequestError
from cluster.plan.schedule import PipelineSchedule
from cluster.runtime.model import inspect_model
from serving.generation import Chat, Prompt
from serving.local import LocalPipeline
from serving.options import Options

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Completion:
    """`finish_reason` is "stop" or "length". The logprobs are None unless asked for."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: str
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


class LLM:
    """A running pipeline. `model` is a Hub id, a folder or a YAML file; the rest are settings."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        if isinstance(schedule := settings.get("schedule"), PipelineSchedule):
            settings["schedule"] = schedule.assignments
        chosen = load_settings(model, **settings)
        self._local = LocalPipeline(inspect_model(chosen), chosen, lambda _: None)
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

    def describe(self) -> dict[str, Any]:
        """The split and its state, as `GET /v1/pipeline` gives them."""
        return self._local.pipeline.describe()

    def close(self) -> None:
        """End the stages, and Ray too if it was started for them."""
        atexit.unregister(self.close)
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, prompts: Sequence[Prompt], given: dict[str, Any]) -> list[Completion]:
        options = Options.checked(**given)
        generation = self._local.prepare(prompts, options)
        scored = options.logprobs is not None
        return [
            Completion(
                piece.text,
                piece.token_ids,
                generation.prompt_of(piece.index),
                str(piece.finish_reason),
                [sample.logprob or 0.0 for sample in piece.samples] if scored else None,
                [dict(sample.top) for sample in piece.samples] if scored else None,
            )
            for piece in self._local.run(generation.whole())
        ]


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )
