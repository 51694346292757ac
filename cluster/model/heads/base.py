"""The interface between the last stage and what answers its batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from cluster.checkpoint.weights import Weights
from cluster.messages import Chunk, Sample
from cluster.model.backends.base import Array, Backend, Outputs, Wanted
from cluster.model.hf.traced_model import TracedModel
from cluster.model.loading.loader import Loader
from cluster.model.runner import Runner
from cluster.model.spec import StageSpec


class Head(ABC):
    runners: Sequence[Runner] = ()  # Of any layers of its own. The stage allocates their KV.

    def __init__(
        self, spec: StageSpec, model: TracedModel, backend: Backend, weights: Weights
    ) -> None:
        """No weight has been read yet, so this is the place to refuse a checkpoint."""
        self.model, self.backend = model, backend

    def load(self, loader: Loader) -> None:
        """Load any weights of its own, under `HEAD`, so that the next stage can take them over."""
        return

    @abstractmethod
    def wanted(self, chunks: list[Chunk]) -> Wanted:
        """What the last range must compute for this batch."""

    @abstractmethod
    def answer(self, chunks: list[Chunk], outputs: Outputs[Array]) -> list[Sample]:
        """Only rank 0 calls this, so it may run no collective."""
