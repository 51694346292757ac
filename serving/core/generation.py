"""The one path of a request: check it, run it, and turn its tokens into text."""

import reprlib
import secrets
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Protocol

from cluster.config.parts import ModelSettings
from cluster.engine_client import EngineClient, Grammar, Submission, TokenOutput
from cluster.engine_status import EngineStatus
from cluster.errors import (
    ContextLengthError,
    GenerationError,
    RequestError,
    StagecoachError,
)
from serving.core.chat.reader import Reader
from serving.core.chat.template import Chat, ChatTemplate, Turn
from serving.core.choice import Choice, Piece
from serving.core.grammar.matcher import Compiler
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

    def __init__(self, generator: "Generator", choices: list[Choice], n: int) -> None:
        self._generator, self._engine, self._choices = generator, generator.engine, choices
        self._open, self._firsts = {choice.asked.id: choice for choice in choices}, choices[::n]
        self.prompt_tokens = sum(len(choice.asked.prompt) for choice in self._firsts)
        self.size, self.completion_tokens = len(choices), 0

    @property
    def cached_tokens(self) -> int:
        """Of `prompt_tokens`, those that did not have to be computed."""
        return sum(choice.cached_tokens for choice in self._firsts)

    def limit(self, max_tokens: int) -> None:
        """Unlike the option, this may be more than the context has room for."""
        for choice in self._choices:
            length = min(choice.asked.max_length, len(choice.asked.prompt) + max_tokens)
            choice.asked = choice.asked._replace(max_length=length)

    def prompt_of(self, index: int) -> list[int]:
        return self._choices[index].asked.prompt

    async def pieces(self) -> AsyncGenerator[list[Piece], None]:
        """All that has arrived since the last read, at once. Closing it cancels the rest."""
        observers, failure = self._generator.observers, None
        for observer in observers:
            observer.began(self)
        try:
            asked = [choice.asked for choice in self._choices]
            async with aclosing(self._engine.generate(asked)) as stream:
                while self._open:
                    pieces: dict[int, Piece] = {}
                    error = self._take(await anext(stream), pieces)
                    if pieces:
                        for observer in observers:
                            observer.advanced(self, list(pieces.values()))
                        yield list(pieces.values())
                    if error:
                        raise error
        except StagecoachError as raised:
            failure = raised
            raise
        finally:
            for observer in observers:
                observer.ended(self, failure)

    async def whole(self) -> list[Piece]:
        totals = [Piece(index) for index in range(self.size)]
        async with aclosing(self.pieces()) as stream:
            async for pieces in stream:
                for piece in pieces:
                    totals[piece.index].extend(piece)
        return totals

    def _take(self, outputs: list[TokenOutput], pieces: dict[int, Piece]) -> Exception | None:
        for output in outputs:
            if not (choice := self._open.get(output.id)):
                continue  # It ran on past a stop string.
            if problem := output.sample.error:
                return (RequestError if output.finish == "refused" else GenerationError)(problem)
            piece = pieces.get(choice.index) or pieces.setdefault(choice.index, Piece(choice.index))
            choice.take(output, piece)
            self.completion_tokens += bool(piece.samples)
            if piece.finish_reason:
                del self._open[output.id]
                self._engine.cancel(output.id)
        return None


class Generator:
    """The front of one model."""

    def __init__(self, engine: EngineClient, settings: ModelSettings) -> None:
        self.engine, self.settings = engine, settings
        self.observers: list[Observer] = []

    def load(
        self, folder: Path, chat_template: str | None, vocab_size: int, why_no_images: str | None
    ) -> None:
        """It must end before the engine is available."""
        self.tokenizer, self._vocab_size = Tokenizer(folder, chat_template), vocab_size
        self.defaults = Defaults.read(folder, self.tokenizer.eos_id)
        images = ImageReader(folder, self.settings.max_images, why_no_images)
        self._template = ChatTemplate(self.tokenizer, self.settings.tool_call_parser, images)
        self.grammars = Compiler(self.tokenizer, vocab_size, self.defaults.eos_ids)

    async def prepare(self, prompts: Sequence[Prompt], options: Options) -> Generation:
        """Every refusal comes from here, before any token is scheduled."""
        if len(prompts) * options.n > MOST_SEQUENCES:
            message = f"a request may ask for {MOST_SEQUENCES} choices at most: prompts times n"
            raise RequestError(message, "prompt")
        await self.engine.available()
        size = options.n * sum(p.size if isinstance(p, Chat) else len(p) for p in prompts)
        size += size_of(options.tools, options.json_schema, options.choice)
        return await in_thread(size, self._prepare, prompts, options, self.engine.status())

    def _prepare(
        self, prompts: Sequence[Prompt], options: Options, status: EngineStatus
    ) -> Generation:
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        self.check_ids(options.logit_bias, "logit_bias")
        turns, lengths = [], []
        for prompt in prompts:  # The first that is too long spares the work on the rest.
            checkpoint()
            turns.append(self.encode(prompt, options, status.context))
            lengths.append(_max_length(turns[-1].token_ids, options, status))
        _check_size([turn.token_ids for turn in turns], options)
        choices: list[Choice] = []
        grammars = {}  # Each is written once.
        for turn, length in zip(turns, lengths, strict=True):
            if (kind := (turn.thinking, bool(turn.calling))) not in grammars:
                grammars[kind] = self.grammars.for_answer(options, turn.thinking, turn.calling)
            grammar, calling = grammars[kind]
            for number in range(options.n):
                checkpoint()
                asked = self._submission(turn, length, options, number, grammar)
                reader = Reader(turn.thinking, calling) if turn.thinking or calling else None
                choices.append(Choice(len(choices), asked, self._text(turn, options), reader))
        return Generation(self, choices, options.n)

    def _text(self, turn: Turn, options: Options) -> Detokenizer:
        tokenizer = self.tokenizer
        hidden_ids = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        hidden_ids -= {tokenizer.added_ids[token] for token in turn.tokens}
        keep_stop = options.include_stop_str_in_output
        return Detokenizer(tokenizer, options.stop, keep_stop, options.min_tokens, hidden_ids)

    def _submission(
        self, turn: Turn, length: int, options: Options, choice: int, grammar: str | None
    ) -> Submission:
        # A generation config may lack the token with which the model waits for a tool's result.
        end = self.tokenizer.added_ids.get(turn.calling.format.end) if turn.calling else None
        end_ids = self.grammars.eos_ids | frozenset(() if end is None else [end])
        stop_ids = frozenset(options.stop_token_ids)
        if grammar or not options.ignore_eos:  # Nothing may follow the end of a grammar.
            stop_ids |= end_ids
        return Submission(
            secrets.randbits(63),  # An engine may have several fronts.
            turn.token_ids,
            length,
            self.defaults.sampling(options, choice),
            frozenset(token for token in stop_ids if token < self._vocab_size),
            self.defaults.steering(options),
            Grammar(grammar, end_ids) if grammar else None,
            turn.images,
            options.prompt_logprobs,
            options.cache_salt,
            options.priority,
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
        size = self._vocab_size
        for token in ids:
            if type(token) is not int or not 0 <= token < size:
                raise RequestError(
                    f"{name} has token id {reprlib.repr(token)}; ids run from 0 to {size - 1}", name
                )


def _max_length(prompt: list[int], options: Options, status: EngineStatus) -> int:
    context = status.context
    answer = max(1, options.min_tokens) if options.max_tokens is None else options.max_tokens
    if (needed := len(prompt) + answer) > context:
        requested = f"{{}} tokens ({len(prompt)} in the prompt, {answer} in the completion)"
        if context < status.max_model_len:
            requested += ", which is more than the KV pool holds"
        param = "max_tokens" if len(prompt) < context else "prompt"
        raise ContextLengthError.of(context, needed, requested, param)
    return context if options.max_tokens is None else needed


def _check_size(prompts: list[list[int]], options: Options) -> None:
    if (count := sum(map(len, prompts)) * options.n) > MOST_PROMPT_TOKENS:
        message = f"prompt tokens times n may be {MOST_PROMPT_TOKENS} at most, not {count}"
        raise RequestError(message, "prompt")
    count *= 0 if options.prompt_logprobs is None else 1 + options.prompt_logprobs
    if count > MOST_PROMPT_LOGPROBS:
        message = f"a request may ask for {MOST_PROMPT_LOGPROBS} prompt logprobs, not {count}"
        raise RequestError(message, "prompt")
