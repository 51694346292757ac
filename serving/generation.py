"""The one path of a request: check it, run it, and turn its tokens into text."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cluster.engine.request import Output, Request
from cluster.errors import GenerationError, PipelineError, RequestError
from cluster.messages import Sample, Sampling
from cluster.runtime.pipeline import Pipeline
from serving.options import MOST_CHOICES, Defaults, Options
from serving.text.detokenizer import Detokenizer
from serving.text.tokenizer import Tokenizer


class Chat(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any] = {}


Prompt = str | Sequence[int] | Chat


@dataclass
class Piece:
    """What one choice has added since its last piece."""

    index: int
    text: str = ""
    samples: list[Sample] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def token_ids(self) -> list[int]:
        return [sample.token_id for sample in self.samples]


class Observer(Protocol):
    """Follows every generation, as metrics and logs do."""

    def began(self, generation: "Generation") -> None: ...

    def advanced(self, generation: "Generation", pieces: list[Piece]) -> None: ...

    def ended(self, generation: "Generation", error: BaseException | None) -> None:
        """Without an error, a choice that has not finished was cancelled."""


class Generation:
    """`n` choices for each prompt. Nothing is scheduled until `pieces` is read."""

    def __init__(
        self,
        generator: "Generator",
        prompts: list[list[int]],
        requests: list[Request],
        how: Options,
    ) -> None:
        self.prompts = prompts
        self.prompt_tokens, self.completion_tokens = sum(map(len, prompts)), 0
        self.size = len(requests)
        self._pipeline, self._n = generator.pipeline, how.n
        self._observers = generator.observers
        self._open = {
            request: (index, Detokenizer(generator.tokenizer, how.stop))
            for index, request in enumerate(requests)
        }

    def prompt_of(self, index: int) -> list[int]:
        return self.prompts[index // self._n]

    async def pieces(self) -> AsyncGenerator[list[Piece], None]:
        """All that has arrived since the last read, at once. Closing it cancels the rest."""
        arrivals: asyncio.Queue[Output | PipelineError] = asyncio.Queue()
        error = None
        for observer in self._observers:
            observer.began(self)
        try:
            for request in self._open:
                self._pipeline.submit(request, arrivals.put_nowait)
            while self._open:
                waiting = [await arrivals.get()]
                waiting += (arrivals.get_nowait() for _ in range(arrivals.qsize()))
                pieces: dict[int, Piece] = {}
                error = next(filter(None, (self._take(item, pieces) for item in waiting)), None)
                if pieces:
                    for observer in self._observers:
                        observer.advanced(self, list(pieces.values()))
                    yield list(pieces.values())
                if error:
                    raise error
        finally:
            self._pipeline.abort(*self._open)
            for observer in self._observers:
                observer.ended(self, error)

    async def whole(self) -> list[Piece]:
        totals = [Piece(index) for index in range(self.size)]
        async with aclosing(self.pieces()) as stream:
            async for pieces in stream:
                for piece in pieces:
                    total = totals[piece.index]
                    total.text += piece.text
                    total.samples += piece.samples
                    total.finish_reason = piece.finish_reason
        return totals

    def _take(self, item: Output | PipelineError, pieces: dict[int, Piece]) -> Exception | None:
        if isinstance(item, PipelineError):
            return item if self._open else None
        request, sample, finish = item
        if request not in self._open:
            return None  # It ran on past a stop string.
        if finish == "error":
            return GenerationError(sample.error)
        index, text = self._open[request]
        piece = pieces.setdefault(index, Piece(index))
        piece.samples.append(sample)
        self.completion_tokens += 1
        if finish != "stop":
            piece.text += text.add(sample.token_id)
        if finish or text.stopped:
            piece.text += text.finish()
            piece.finish_reason = "stop" if text.stopped else finish
            del self._open[request]
            self._pipeline.abort(request)
        return None


class Generator:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.observers: list[Observer] = []

    def load_tokenizer(self) -> None:
        folder = self.pipeline.model.source.folder()
        self.tokenizer = Tokenizer(folder)
        self.defaults = Defaults.read(folder, self.tokenizer.eos_id)

    async def start(self) -> None:
        await self.pipeline.start(also=self.load_tokenizer)

    async def prepare(self, prompts: Sequence[Prompt], options: Options) -> Generation:
        """Every refusal comes from here, before any token is scheduled."""
        await self.pipeline.available()
        # On a thread, so that a huge prompt holds up no one else.
        tokens = await asyncio.to_thread(lambda: [self._encode(prompt) for prompt in prompts])
        self._check_ids(options.stop_token_ids, "stop_token_ids")
        stop_ids = frozenset(options.stop_token_ids)
        stop_ids |= frozenset() if options.ignore_eos else self.defaults.eos_ids
        requests = [
            Request(list(ids), self._length(ids, options), self._sampling(options, i), stop_ids)
            for ids in tokens
            for i in range(options.n)
        ]
        return Generation(self, tokens, requests, options)

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Chat):
            ids = self.tokenizer.encode_chat(prompt.messages, **prompt.template_variables)
        elif isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt) if prompt else []
        else:
            ids = list(prompt)
        if not ids:
            raise RequestError("the prompt is empty", "prompt")
        self._check_ids(ids, "prompt")
        return ids

    def _check_ids(self, ids: Sequence[int], name: str) -> None:
        size = self.pipeline.model.description.vocab_size
        for token in ids:
            if type(token) is not int or not 0 <= token < size:
                raise RequestError(
                    f"{name} has token id {token!r}; ids run from 0 to {size - 1}", name
                )

    def _length(self, prompt: list[int], options: Options) -> int:
        context, pool = self.pipeline.max_model_len, self.pipeline.engine.capacity_tokens
        needed = len(prompt) + (options.max_tokens or 1)
        for limit, name in ((context, "the model's maximum context length"), (pool, "the KV pool")):
            if needed > limit:
                raise RequestError(
                    f"{name} is {limit} tokens, but the request needs {needed}: {len(prompt)} "
                    f"for its prompt and {options.max_tokens or 1} for its answer",
                    "max_tokens" if len(prompt) < limit else "prompt",
                )
        return needed if options.max_tokens else min(context, pool)

    def _sampling(self, options: Options, choice: int) -> Sampling:
        defaults, seed = self.defaults, options.seed
        return Sampling(
            defaults.temperature if options.temperature is None else options.temperature,
            options.top_p or defaults.top_p,
            max(0, defaults.top_k if options.top_k is None else options.top_k),
            (secrets.randbits(62) if seed is None else seed) * MOST_CHOICES + choice,
            options.logprobs,
        )
