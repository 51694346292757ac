"""One choice of a generation: the engine's tokens in, pieces of the answer out."""

from dataclasses import dataclass, field

from cluster.engine.request import Output
from cluster.errors import GenerationError
from cluster.messages import Sample
from serving.text.detokenizer import Detokenizer


@dataclass
class Piece:
    """What one choice has added since its last piece. With `max_tokens` 0 it has no samples."""

    index: int
    text: str = ""
    samples: list[Sample] = field(default_factory=list)
    finish_reason: str | None = None
    # One for each prompt token after the first, in the choice's first piece, if asked for.
    prompt_samples: list[Sample] = field(default_factory=list)
    # The text that each sample released. Half a character, or of a stop string, comes later.
    token_texts: list[str] = field(default_factory=list)
    stop_string: str | None = None  # A "stop" without one came from a token, such as EOS.

    @property
    def token_ids(self) -> list[int]:
        return [sample.token_id for sample in self.samples]

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.samples += later.samples
        self.prompt_samples += later.prompt_samples
        self.token_texts += later.token_texts
        self.finish_reason, self.stop_string = later.finish_reason, later.stop_string


class Choice:
    def __init__(self, index: int, detokenizer: Detokenizer, is_empty: bool) -> None:
        """The engine always draws a token. A choice that `is_empty` drops it."""
        self.index, self._detokenizer, self._is_empty = index, detokenizer, is_empty

    def take(self, output: Output, piece: Piece) -> None:
        request, sample, finish = output
        if request.scores:  # The first token comes after all of them.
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
        piece.text += text


def failure_of(output: Output) -> GenerationError | None:
    request, sample, finish = output
    if finish == "error":
        constraint = request.guide and request.guide.constraint
        return GenerationError((constraint and constraint.problem) or sample.error)
    if request.scores and (errors := [s.error for s in request.scores.samples if s.error]):
        return GenerationError(errors[0])
    return None
