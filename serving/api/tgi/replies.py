"""Response bodies and stream events."""

from contextlib import aclosing
from typing import Any

from cluster.messages import Sample
from serving.api import encoding
from serving.api.streaming import Events
from serving.api.tgi.requests import GenerateBody
from serving.core.choice import Piece
from serving.core.generation import Generation
from serving.core.text.tokenizer import Tokenizer
from serving.core.threads import in_thread_if_large

Json = dict[str, Any]


class Reply:
    def __init__(
        self, body: GenerateBody, generation: Generation, tokenizer: Tokenizer, seed: int | None
    ) -> None:
        self._wanted, self._generation, self._tokenizer = body.parameters, generation, tokenizer
        self._seed = seed
        self.size = 0  # Of what `whole` gave: about its count of tokens.
        self._start = body.inputs if body.parameters.return_full_text else ""

    async def whole(self) -> Json:
        [piece] = await self._generation.whole()
        self.size = piece.size
        return await in_thread_if_large(self.size, self._whole, piece)

    def _whole(self, piece: Piece) -> Json:
        reply: Json = {"generated_text": self._start + piece.text}
        if self._wanted.wants_details:
            tokens = {"prefill": self._prefill(piece), "tokens": self._tokens(piece)}
            reply["details"] = self._ending(piece) | tokens
            if self._wanted.top_n_tokens:
                reply["details"]["top_tokens"] = list(map(self._top, piece.samples))
        return reply

    async def events(self) -> Events:
        """One event for each token. Tokens that arrived together are sent together."""
        texts, count = [self._start], 0
        async with aclosing(self._generation.pieces()) as stream:
            async for [piece] in stream:
                events = []
                for sample, token in zip(piece.samples, self._tokens(piece), strict=True):
                    count += 1
                    event = {
                        "index": count,
                        "token": token,
                        "generated_text": None,
                        "details": None,
                    }
                    events.append(event | ({"top_tokens": self._top(sample)} if sample.top else {}))
                texts.append(piece.text)
                if piece.finish_reason:
                    details = self._ending(piece) | {"input_length": self._generation.prompt_tokens}
                    events[-1] |= {"generated_text": "".join(texts), "details": details}
                yield b"".join(map(encoding.event, events))

    def _ending(self, piece: Piece) -> Json:
        stop = "stop_sequence" if piece.stop_string else "eos_token"
        return {
            "finish_reason": "length" if piece.finish_reason == "length" else stop,
            "generated_tokens": self._generation.completion_tokens,
            "seed": self._seed,
        }

    def _prefill(self, piece: Piece) -> list[Json]:
        if not self._wanted.decoder_input_details:
            return []
        samples = Sample(self._generation.prompt_of(0)[0]), *piece.prompt_samples
        return [
            {"id": sample.token_id, "text": self._alone(sample.token_id), "logprob": sample.logprob}
            for sample in samples
        ]

    def _tokens(self, piece: Piece) -> list[Json]:
        pairs = zip(piece.samples, piece.token_texts, strict=True)
        return [self._token(sample.token_id, sample.logprob, text) for sample, text in pairs]

    def _top(self, sample: Sample) -> list[Json]:
        return [self._token(token, logprob, self._alone(token)) for token, logprob in sample.top]

    def _token(self, token: int, logprob: float | None, text: str) -> Json:
        special = token in self._tokenizer.special_ids
        text = self._alone(token) if special else text
        return {"id": token, "text": text, "logprob": logprob, "special": special}

    def _alone(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")
