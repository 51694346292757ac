"""A front and its engine in one process. Nothing else in `serving` knows what an engine is."""

from collections.abc import Sequence
from functools import partial

from cluster.config import PipelineSettings
from cluster.engine_client import EngineClient
from cluster.engine_status import Event
from cluster.runtime.executor.ray_executor import RayExecutor
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from serving.core.generation import Generator


class Host:
    def __init__(self, model: ModelInfo, settings: PipelineSettings, replica: int = 0) -> None:
        self.model, self._own = model, Pipeline(model, settings, RayExecutor(), replica)
        self.pipeline: EngineClient = self._own
        self.generator = Generator(self._own, settings.model)

    async def start(self, events: Sequence[Event] = (), resumes: bool = False) -> None:
        """As `Pipeline.start` does."""
        await self._own.start(partial(load_text, self.generator, self._own), events, resumes)


def why_no_images(model: ModelInfo) -> str | None:
    return None if model.description.encoder else model.why_no_images


def load_text(generator: Generator, pipeline: Pipeline) -> None:
    """Both sides compile each grammar, so in one process they share a compiler and its cache."""
    model = pipeline.model
    size = model.description.vocab_size
    generator.load(model.source.folder(), model.chat_template, size, why_no_images(model))
    pipeline.constraint_for = generator.grammars.constraint_for
