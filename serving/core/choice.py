"""Turn the tokens sampled for one choice into pieces (deltas) of its answer."""

from dataclasses import dataclass, field

from cluster.engine_client import Submission, TokenOutput
from cluster.messages import Sample
from serving.core.chat.reader import Parts, Reader
from serving.core.text.detokenizer import Detokenizer


@dataclass
class Piece(Parts):
    """What one choice has added since its last piece. With `max_tokens` 0 it has no samples."""

    index: int
    samples: list[Sample] = field(default_factory=list)
    finish_reason: str | None = None
    # One for each prompt token after the first, in the choice's first piece, if asked for.
    prompt_samples: list[Sample] = field(default_factory=list)
    # The text that each sample released, before a chat's reasoning and calls are parsed out.
    # Half a character, or half a stop string, comes with a later sample.
    token_texts: list[str] = field(default_factory=list)
    stop_string: str | None = None  # A "stop" without one came from a token, such as EOS.
    reasoning_tokens: int = 0

    @property
    def token_ids(self) -> list[int]:
        return [sample.token_id for sample in self.samples]

    @property
    def size(self) -> int:
        """How many tokens it names, those in top logprobs included."""
        lists = filter(None, (self.samples, self.prompt_samples))
        return sum(len(samples) * (1 + len(samples[0].top)) for samples in lists)

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        for call in later.tool_calls:
            self.add_call(call)
        self.samples += later.samples
        self.prompt_samples += later.prompt_samples
        self.token_texts += later.token_texts
        self.reasoning_tokens += later.reasoning_tokens
        self.finish_reason, self.stop_string = later.finish_reason, later.stop_string


class Choice:
    def __init__(
        self, index: int, asked: Submission, detokenizer: Detokenizer, reader: Reader | None
    ) -> None:
        self.index, self.asked, self._detokenizer, self._reader = index, asked, detokenizer, reader
        self.cached_tokens, self._has_begun = 0, False

    def take(self, output: TokenOutput, piece: Piece) -> None:
        _, sample, finish, cached_tokens, prompt_samples = output
        if not self._has_begun:
            self._has_begun = True
            self.cached_tokens, piece.prompt_samples = cached_tokens, list(prompt_samples)
            if self.asked.max_length == len(self.asked.prompt):  # One is sampled all the same.
                piece.finish_reason = "length"
                return
        detokenizer = self._detokenizer
        text = "" if finish == "stop" else detokenizer.add(sample.token_id)
        if finish or detokenizer.stopped:
            text += detokenizer.finish()
            piece.stop_string = detokenizer.stopped
            piece.finish_reason = "stop" if detokenizer.stopped else finish
        piece.samples.append(sample)
        piece.token_texts.append(text)
        if not self._reader:
            piece.text += text
            return
        was_reasoning = self._reader.is_reasoning
        is_last = bool(piece.finish_reason)
        self._reader.read(text, piece, is_last, is_cut=is_last and finish != "stop")
        piece.reasoning_tokens += was_reasoning or self._reader.is_reasoning
        if finish == "stop" and self._reader.calls:
            piece.finish_reason = "tool_calls"
