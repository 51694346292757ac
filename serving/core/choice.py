"""Turn the tokens sampled for one choice into pieces (deltas) of its answer."""

from dataclasses import dataclass, field

from cluster.engine.request import Output
from cluster.errors import GenerationError, RequestError, StagecoachError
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
        self, index: int, detokenizer: Detokenizer, reader: Reader | None, is_empty: bool
    ) -> None:
        """`is_empty` means `max_tokens` is 0. One token is sampled anyway, and dropped."""
        self.index, self._detokenizer, self._is_empty = index, detokenizer, is_empty
        self._reader = reader

    def take(self, output: Output, piece: Piece) -> None:
        request, sample, finish = output
        if request.scores:  # The prompt's logprobs are complete once the first token arrives.
            piece.prompt_samples, request.scores = request.scores.samples, None
            if self._is_empty:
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


def failure_of(output: Output) -> StagecoachError | None:
    request, sample, finish = output
    if finish == "error":
        constraint = request.logits_processor and request.logits_processor.constraint
        problem = constraint and constraint.problem
        return RequestError(problem) if problem else GenerationError(sample.error)
    if request.scores and (errors := [s.error for s in request.scores.samples if s.error]):
        return GenerationError(errors[0])
    return None
