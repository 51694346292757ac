"""The one path of a request: check it, run it, and turn its tokens into text."""

import asyncio
import reprlib
import secrets
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from llguidance import LLMatcher

from cluster.engine.logits_processor import LogitsProcessor
from cluster.engine.prefix_cache import BlockHashes
from cluster.engine.request import Output, PromptScores, Request
from cluster.errors import ContextLengthError, PipelineError, RequestError
from cluster.messages import Sampling
from cluster.runtime.pipeline import Pipeline
from serving.core.chat.reader import Reader
from serving.core.chat.template import Chat, ChatTemplate, Turn
from serving.core.choice import Choice, Piece, failure_of
from serving.core.grammar.matcher import Compiler, Matcher
from serving.core.images import ImageReader
from serving.core.options import Defaults, Options, as_integer
from serving.core.text.detokenizer import Detokenizer
from serving.core.text.tokenizer import Tokenizer
from serving.core.threads import checkpoint, in_thread, size_of

MOST_SEQUENCES = 2048  # Prompts times `n`.
MOST_PROMPT_TOKENS = 1 << 23  # Times `n`, since each choice has a copy.
MOST_PROMPT_LOGPROBS = 1 << 21  # All are held until the reply is sent.


Prompt = str | Sequence[int] | Chat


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
        choices: dict[Request, Choice],
        how: Options,
    ) -> None:
        self.prompts = prompts
        self.prompt_tokens, self.completion_tokens = sum(map(len, prompts)), 0
        self.size = len(choices)
        self._pipeline, self._n = generator.pipeline, how.n
        self._observers = generator.observers
        self._open, self._firsts = choices, list(choices)[:: how.n]

    @property
    def cached_tokens(self) -> int:
        """Of `prompt_tokens`, those that did not have to be computed."""
        return sum(request.cached_tokens or 0 for request in self._firsts)

    def limit(self, max_tokens: int) -> None:
        """Unlike the option, this may be more than the context has room for."""
        for request in self._open:
            request.max_length = min(request.max_length, len(request.tokens) + max_tokens)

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
                    totals[piece.index].extend(piece)
        return totals

    def _take(self, item: Output | PipelineError, pieces: dict[int, Piece]) -> Exception | None:
        if isinstance(item, PipelineError):
            return item if self._open else None
        if not (choice := self._open.get(item.request)):
            return None  # It ran on past a stop string.
        if error := failure_of(item):
            return error
        piece = pieces.get(choice.index) or pieces.setdefault(choice.index, Piece(choice.index))
        choice.take(item, piece)
        self.completion_tokens += bool(piece.samples)
        if piece.finish_reason:
            del self._open[item.request]
            self._pipeline.abort(item.request)
        return None


class Generator:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.observers: list[Observer] = []

    def load_tokenizer(self) -> None:
        folder = self.pipeline.model.source.folder()
        self.tokenizer = Tokenizer(folder, self.pipeline.model.chat_template)
        self.defaults = Defaults.read(folder, self.tokenizer.eos_id)
        settings = self.pipeline.settings.model
        images = ImageReader(self.pipeline.model, settings.max_images)
        self._template = ChatTemplate(self.tokenizer, settings.tool_call_parser, images)
        size = self.pipeline.model.description.vocab_size
        self._grammars = Compiler(self.tokenizer, size, self.defaults.eos_ids)

    async def start(self) -> None:
        await self.pipeline.start(also=self.load_tokenizer)

    async def prepare(self, prompts: Sequence[Prompt], options: Options) -> Generation:
        """Every refusal comes from here, before any token is scheduled."""
        if len(prompts) * options.n > MOST_SEQUENCES:
            message = f"a request may ask for {MOST_SEQUENCES} choices at most: prompts times n"
            raise RequestError(message, "prompt")
        await self.pipeline.available()
        size = options.n * sum(p.size if isinstance(p, Chat) else len(p) for p in prompts)
        size += size_of(options.tools, options.json_schema, options.choice)
        return await in_thread(size, self._prepare, prompts, options)

    def _prepare(self, prompts: Sequence[Prompt], options: Options) -> Generation:
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        self.check_ids(options.logit_bias, "logit_bias")
        turns = []
        for prompt in prompts:  # The first that is too long spares the work on the rest.
            checkpoint()
            turns.append(self.encode(prompt, options, self._context))
            self._length(turns[-1].token_ids, options)
        tokens = [turn.token_ids for turn in turns]
        _check_size(tokens, options)
        choices: dict[Request, Choice] = {}
        grammars: dict[tuple[Any, ...], Any] = {}  # Each is compiled once.
        for turn in turns:
            if (kind := (turn.thinking, bool(turn.calling))) not in grammars:
                grammars[kind] = self._grammars.for_answer(options, turn.thinking, turn.calling)
            grammar, calling = grammars[kind]
            for number in range(options.n):
                checkpoint()
                request = self._request(turn, options, number, grammar)
                if self.pipeline.scheduler.kv.cached:
                    request.reusable()  # Here, since hashing would hold up the event loop.
                choices[request] = self._choice(
                    len(choices), turn._replace(calling=calling), options
                )
        return Generation(self, tokens, choices, options)

    def _choice(self, index: int, turn: Turn, options: Options) -> Choice:
        tokenizer = self.tokenizer
        hidden_ids = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        hidden_ids -= {tokenizer.added_ids[token] for token in turn.tokens}
        keep_stop = options.include_stop_str_in_output
        text = Detokenizer(tokenizer, options.stop, keep_stop, options.min_tokens, hidden_ids)
        reader = Reader(turn.thinking, turn.calling) if turn.thinking or turn.calling else None
        return Choice(index, text, reader, is_empty=options.max_tokens == 0)

    def _request(
        self, turn: Turn, options: Options, choice: int, grammar: LLMatcher | None
    ) -> Request:
        prompt, defaults, top = turn.token_ids, self.defaults, options.prompt_logprobs
        # A generation config may lack the token with which the model waits for a tool's result.
        end = self.tokenizer.added_ids.get(turn.calling.format.end) if turn.calling else None
        end_ids = frozenset(() if end is None else [end])
        constraint = Matcher(grammar, self._grammars.eos_ids | end_ids) if grammar else None
        stop_ids = frozenset(options.stop_token_ids)
        if constraint or not options.ignore_eos:  # Nothing may follow the end of a grammar.
            stop_ids |= defaults.eos_ids | end_ids
        size = self.pipeline.model.description.vocab_size
        logits_processor = LogitsProcessor(
            len(prompt),
            defaults.min_p if options.min_p is None else options.min_p,
            options.repetition_penalty or defaults.repetition_penalty,
            options.frequency_penalty,
            options.presence_penalty,
            options.logit_bias,
            options.min_tokens,
            frozenset(token for token in stop_ids if 0 <= token < size),  # A config's may not be.
            constraint,
        )
        length = self._length(prompt, options)
        return Request(
            list(prompt),
            length,
            self._sampling(options, choice),
            stop_ids,
            None if logits_processor.is_idle else logits_processor,
            None if top is None else PromptScores(len(prompt), top),
            BlockHashes(
                options.cache_salt, turn.images.digests_by_block() if turn.images else None
            ),
            options.priority,
            turn.images,
        )

    def encode(self, prompt: Prompt, options: Options, context: int | None = None) -> Turn:
        if isinstance(prompt, Chat):
            turn = self._template.turn(prompt, options, context)
        elif options.functions:
            raise RequestError("tools need a chat, not a plain prompt", "tools")
        elif isinstance(prompt, str):
            turn = Turn(self.tokenizer.encode(prompt, context=context) if prompt else [])
        else:
            turn = Turn(list(map(as_integer, prompt)))
        if not turn.token_ids:
            raise RequestError("the prompt is empty", "prompt")
        self.check_ids(turn.token_ids, "prompt")
        return turn

    def check_ids(self, ids: Iterable[int], name: str) -> None:
        size = self.pipeline.model.description.vocab_size
        for token in ids:
            if type(token) is not int or not 0 <= token < size:
                raise RequestError(
                    f"{name} has token id {reprlib.repr(token)}; ids run from 0 to {size - 1}", name
                )

    @property
    def _context(self) -> int:
        """The most tokens in one request. A small KV pool lowers it."""
        return min(self.pipeline.max_model_len, self.pipeline.scheduler.capacity_tokens)

    def _length(self, prompt: list[int], options: Options) -> int:
        context = self._context
        answer = max(1, options.min_tokens) if options.max_tokens is None else options.max_tokens
        if (needed := len(prompt) + answer) > context:
            requested = f"{{}} tokens ({len(prompt)} in the prompt, {answer} in the completion)"
            if context < self.pipeline.max_model_len:
                requested += ", which is more than the KV pool holds"
            param = "max_tokens" if len(prompt) < context else "prompt"
            raise ContextLengthError.of(context, needed, requested, param)
        return context if options.max_tokens is None else needed

    def _sampling(self, options: Options, choice: int) -> Sampling:
        defaults, seed = self.defaults, options.seed
        return Sampling(
            defaults.temperature if options.temperature is None else options.temperature,
            options.top_p or defaults.top_p,
            max(0, defaults.top_k if options.top_k is None else options.top_k),
            secrets.randbits(62) if seed is None else seed,
            options.logprobs,
            choice=choice,
            typical_p=options.typical_p,
        )


def _check_size(prompts: list[list[int]], options: Options) -> None:
    if (count := sum(map(len, prompts)) * options.n) > MOST_PROMPT_TOKENS:
        message = f"prompt tokens times n may be {MOST_PROMPT_TOKENS} at most, not {count}"
        raise RequestError(message, "prompt")
    count *= 0 if options.prompt_logprobs is None else 1 + options.prompt_logprobs
    if count > MOST_PROMPT_LOGPROBS:
        message = f"a request may ask for {MOST_PROMPT_LOGPROBS} prompt logprobs, not {count}"
        raise RequestError(message, "prompt")
