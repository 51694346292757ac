"""Response bodies and stream chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import aclosing
from functools import cached_property
from typing import Any

from cluster.messages import Sample
from serving.api import encoding
from serving.api.openai.requests import CompletionBody, GenerationBody
from serving.api.streaming import Events
from serving.core.generation import Generation, Piece, Prompt
from serving.core.text.tokenizer import Tokenizer, characters
from serving.core.threads import in_thread_if_large

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: GenerationBody, generation: Generation, tokenizer: Tokenizer, model: str
    ) -> None:
        self._body, self._generation, self._tokenizer = body, generation, tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._characters = Counter[int]()  # The length of each choice's text so far.
        self.size = 0  # Of what `whole` or `events` last gave: about its count of tokens.

    async def whole(self) -> Json:
        choices = await self._choices(await self._generation.whole())
        return self._head | {"object": self.whole_object, "choices": choices} | self._usage()

    async def events(self) -> Events:
        head, wanted = self._head | {"object": self.chunk_object}, self._body.stream_options
        async with aclosing(self._generation.pieces()) as stream:
            async for pieces in stream:
                usage = self._usage() if wanted.continuous_usage_stats else {}
                chunks = [head | {"choices": [one]} | usage for one in await self._choices(pieces)]
                yield await encoding.events(chunks, self.size)
        if wanted.include_usage:
            yield encoding.event(head | {"choices": []} | self._usage())

    async def _choices(self, pieces: list[Piece]) -> list[Json]:
        self.size = sum(piece.size for piece in pieces)
        if self._body.return_token_ids or getattr(self._body, "echo", False):
            firsts = (piece.index for piece in pieces if piece.index not in self._begun)
            self.size += sum(len(self._generation.prompt_of(index)) for index in firsts)
        return await in_thread_if_large(self.size, list, map(self._choice, pieces))

    def _choice(self, piece: Piece) -> Json:
        choice = {"index": piece.index, "logprobs": None, **self._content(piece)}
        if self._body.prompt_logprobs is not None and piece.index not in self._begun:
            choice["prompt_logprobs"] = [None, *map(self._ranks, piece.prompt_samples)]
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if piece.index not in self._begun:
                choice["prompt_token_ids"] = self._generation.prompt_of(piece.index)
        self._begun.add(piece.index)
        return choice | {"finish_reason": piece.finish_reason}

    def _ranks(self, sample: Sample) -> Json:
        """vLLM's `prompt_logprobs` format. A token that is not among the likeliest has no rank."""
        ranks = {token: rank for rank, (token, _) in enumerate(sample.top, 1)}
        text_of = self._tokenizer.token_text
        return {
            str(token): {"logprob": p, "rank": ranks.get(token), "decoded_token": text_of(token)}
            for token, p in ((sample.token_id, sample.logprob), *sample.top)
        }

    def _usage(self) -> Json:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": completion}
        details = {"prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens}}
        return {"usage": counts | {"total_tokens": prompt + completion} | details}

    @abstractmethod
    def _content(self, piece: Piece) -> Json:
        """The choice's text or message, with any logprobs."""


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    _body: CompletionBody

    def _content(self, piece: Piece) -> Json:
        echo, samples, offsets = "", piece.samples, list[int]()
        if self._body.echo and piece.index not in self._begun:
            ids = self._generation.prompt_of(piece.index)
            given = self._prompts[piece.index // self._body.n]
            echo = given if isinstance(given, str) else self._tokenizer.decode_whole(ids)
            if self._body.logprobs is not None:
                samples = [Sample(ids[0]), *piece.prompt_samples, *samples]
                offsets = self._tokenizer.offsets(echo, ids)
                self._characters[piece.index] = len(echo)
        if self._body.logprobs is None:
            return {"text": echo + piece.text}
        text_of = self._tokenizer.token_text
        logprobs = {
            "tokens": [text_of(sample.token_id) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": list(map(self._top, samples)),
            "text_offset": offsets + self._offsets(piece),
        }
        return {"text": echo + piece.text, "logprobs": logprobs}

    @cached_property
    def _prompts(self) -> list[Prompt]:
        return self._body.prompts()

    def _top(self, sample: Sample) -> Json | None:
        if sample.logprob is None:
            return None  # Nothing predicts a prompt's first token.
        top: Json = {}
        for token, logprob in (*sample.top, (sample.token_id, sample.logprob)):
            top.setdefault(self._tokenizer.token_text(token), logprob)  # Texts may collide.
        return top

    def _offsets(self, piece: Piece) -> list[int]:
        offsets = []
        for token in piece.token_ids:
            offsets.append(self._characters[piece.index])
            if token not in self._tokenizer.special_ids or not self._body.skip_special_tokens:
                self._characters[piece.index] += characters(self._tokenizer.token_bytes(token))
        return offsets


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    async def whole(self) -> Json:
        reply = await super().whole()
        if self._body.prompt_logprobs is not None:  # vLLM puts it at the top level for chat.
            for choice in reply["choices"]:
                reply["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return reply

    def _content(self, piece: Piece) -> Json:
        message: Json = {} if piece.index in self._begun else {"role": "assistant"}
        said_else = piece.reasoning or piece.tool_calls
        message["content"] = piece.text or (None if said_else else "")
        if piece.reasoning:  # Clients differ in which key they read.
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = [call.as_json(self._body.stream) for call in piece.tool_calls]
        content: Json = {"delta" if self._body.stream else "message": message}
        if self._body.logprobs:
            content["logprobs"] = {"content": list(map(self._entry, piece.samples))}
        return content

    def _entry(self, sample: Sample) -> Json:
        top = [self._token(*pair) for pair in sample.top]
        return self._token(sample.token_id, sample.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float | None) -> Json:
        raw = list(self._tokenizer.token_bytes(token))
        return {"token": self._tokenizer.token_text(token), "logprob": logprob, "bytes": raw}
