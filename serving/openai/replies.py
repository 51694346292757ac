"""Response bodies and stream chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from cluster.messages import Sample
from serving.generation import Generation, Piece
from serving.openai.requests import GenerationBody
from serving.text.tokenizer import Tokenizer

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
        self._characters = Counter[int]()

    async def whole(self) -> Json:
        choices = [self._choice(piece) for piece in await self._generation.whole()]
        return self._head | {"object": self.whole_object, "choices": choices} | self._usage()

    async def chunks(self) -> AsyncGenerator[list[Json], None]:
        head, wanted = self._head | {"object": self.chunk_object}, self._body.stream_options
        async with aclosing(self._generation.pieces()) as stream:
            async for pieces in stream:
                usage = self._usage() if wanted.continuous_usage_stats else {}
                yield [head | {"choices": [self._choice(piece)]} | usage for piece in pieces]
        if wanted.include_usage:
            yield [head | {"choices": []} | self._usage()]

    def _choice(self, piece: Piece) -> Json:
        choice = {"index": piece.index, **self._content(piece), "logprobs": None}
        if piece.samples[0].logprob is not None:
            choice["logprobs"] = self._logprobs(piece)
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if piece.index not in self._begun:
                choice["prompt_token_ids"] = self._generation.prompt_of(piece.index)
        self._begun.add(piece.index)
        return choice | {"finish_reason": piece.finish_reason}

    def _usage(self) -> Json:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": completion}
        details = {"prompt_tokens_details": {"cached_tokens": 0}}  # There is no prefix cache.
        return {"usage": counts | {"total_tokens": prompt + completion} | details}

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        text_of, offsets = self._tokenizer.token_text, []
        for token in piece.token_ids:
            offsets.append(self._characters[piece.index])
            if token not in self._tokenizer.special_ids:
                # Each character has one byte that does not continue another.
                raw = self._tokenizer.token_bytes(token)
                self._characters[piece.index] += sum(byte & 0xC0 != 0x80 for byte in raw)
        return {
            "tokens": list(map(text_of, piece.token_ids)),
            "token_logprobs": [sample.logprob for sample in piece.samples],
            "top_logprobs": [
                {text_of(token): logprob for token, logprob in (*s.top, (s.token_id, s.logprob))}
                for s in piece.samples
            ],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, piece: Piece) -> Json:
        role = {} if piece.index in self._begun else {"role": "assistant"}
        return {"delta" if self._body.stream else "message": role | {"content": piece.text}}

    def _logprobs(self, piece: Piece) -> Json:
        return {"content": list(map(self._entry, piece.samples))}

    def _entry(self, sample: Sample) -> Json:
        top = [self._token(*pair) for pair in sample.top]
        return self._token(sample.token_id, sample.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float | None) -> Json:
        raw = list(self._tokenizer.token_bytes(token))
        return {"token": self._tokenizer.token_text(token), "logprob": logprob, "bytes": raw}
