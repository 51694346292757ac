"""All that a front may ask of an engine. Only plain data passes, so either could be elsewhere.

The front keeps each request's `Submission` and its tokens so far, which is all that another engine
needs to go on with it. A grammar travels as its source: the engine makes the masks, since asking
the front for one would hold up every step.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from cluster.engine_status import BatchTrace, Description, EngineStatus
from cluster.messages import Sample, Sampling

Finish = Literal["stop", "length", "error"]


class PromptImage(NamedTuple):
    digest: bytes
    data: bytes
    positions: Sequence[int]  # Of the tokens that its features replace.
    columns: int = 0  # With M-RoPE, those tokens are a grid of this width.
    cost: int = 0  # Of decoding its file, in pixels.
    is_bidirectional: bool = False  # Each of its tokens sees all that are next to it.


class Steering(NamedTuple):
    """What edits the logits of a request's draws, apart from a grammar."""

    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bias: Mapping[int, float] = {}
    min_tokens: int = 0


class Grammar(NamedTuple):
    source: str  # For llguidance.
    end_ids: frozenset[int]


class Submission(NamedTuple):
    """One choice of one prompt."""

    id: int
    prompt: list[int]
    max_length: int  # Of the prompt and the answer.
    sampling: Sampling
    stop_ids: frozenset[int]
    steering: Steering
    grammar: Grammar | None
    images: Sequence[PromptImage]
    prompt_logprobs: int | None
    cache_salt: str
    priority: int
    answered: Sequence[int] = ()  # By an earlier engine.


class TokenOutput(NamedTuple):
    """With "error", or "refused" if the request is at fault, `sample.error` says why."""

    id: int
    sample: Sample
    finish: Finish | Literal["refused"] | None
    cached_tokens: int  # Of the prompt.
    prompt_samples: Sequence[Sample]  # With the first token, if they were asked for.


class Inspected(Protocol):
    """One replica, for the routes that show or change it."""

    def describe(self) -> Description: ...

    def trace(self) -> list[BatchTrace]: ...

    async def repartition(self, split: Mapping[str, object]) -> None:
        """`split` has settings such as `layers`, which the engine checks."""

    async def drain(self, node: str, undo: bool = False) -> None: ...


class Look(Protocol):
    """Gives the replicas that a front can speak for, with what they tell brought up to date."""

    async def __call__(self, with_trace: bool = False) -> Sequence[Inspected]: ...


class EngineClient(Inspected, Protocol):
    """A call raises `PipelineError` if the engine cannot serve."""

    async def available(self) -> None:
        """Wait for a recovery or a move to end."""

    def generate(
        self, submissions: Sequence[Submission]
    ) -> AsyncGenerator[list[TokenOutput], None]:
        """Each read gives all that has arrived. It ends when closed, which cancels the rest."""

    def cancel(self, *ids: int) -> None:
        """Harmless for a submission that has finished."""

    def status(self) -> EngineStatus: ...

    def stop_admitting(self, why: str) -> None:
        """Open requests go on, through a recovery if need be."""

    def close(self, why: str = ...) -> None: ...
