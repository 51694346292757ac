"""A pipeline driven from this process, for callers that have no event loop."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from cluster.config import Settings
from cluster.engine_status import Description
from cluster.errors import PipelineError
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.ray_env.connect import connected
from serving.core.generation import Generation, Prompt
from serving.core.options import Options
from serving.host import Host

_T = TypeVar("_T")


class LocalPipeline(Host):
    def __init__(
        self, model: ModelInfo, settings: Settings, on_state: Callable[[Description], None]
    ) -> None:
        """`on_state` follows start-up."""
        super().__init__(model, settings.pipeline.updated(replicas=1))
        with contextlib.ExitStack() as stack:
            stack.enter_context(connected(settings.cluster.address))
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            self._thread.start()
            stack.callback(self._stop_loop)
            starting = asyncio.run_coroutine_threadsafe(self.start(), self._loop)
            while concurrent.futures.wait([starting], timeout=0.25).not_done:
                on_state(self.pipeline.describe())
            starting.result()
            self._stack = stack.pop_all()

    def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        if self._loop.is_closed():
            work.close()
            raise PipelineError("the pipeline was closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this frees the requests.

    def prepare(self, prompts: Sequence[Prompt], options: Options) -> Generation:
        """As in Transformers, decoding is greedy unless the model or the caller asks to sample."""
        asked = options.model_fields_set & {"temperature", "top_p", "top_k", "min_p"}
        if not asked and not self.generator.defaults.samples:
            options = options.model_copy(update={"temperature": 0.0})
        return self.run(self.generator.prepare(prompts, options))

    def close(self) -> None:
        self._stack.close()

    def _stop_loop(self) -> None:
        async def wind_down() -> None:
            self.pipeline.close()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=2)  # Callers hear that it closed.

        self.run(wind_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
