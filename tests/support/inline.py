"""The serving layer over real stages, in one process and without starting Ray."""

import asyncio
import functools
import json

from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from cluster.engine.scheduler import Scheduler
from cluster.messages import BatchResult
from cluster.runtime.executor.ray_executor import RayExecutor
from cluster.runtime.model_info import inspect_model
from cluster.runtime.pipeline import Pipeline
from serving.api.offline import whole_reply
from serving.core.generation import Generator
from serving.host import load_text
from tests.support.in_process import Chain


def post(generator, url="/v1/completions", **body):
    """The status and the reply, which must be strict JSON."""
    status, reply = asyncio.run(whole_reply(generator, url, body))
    return status, json.loads(json.dumps(reply, allow_nan=False))


@functools.cache
def inline_pipeline(model):
    """One for all the tests of a process. Each begins with `reset`."""
    return InlinePipeline(model)


class InlinePipeline(Pipeline):
    """An engine with no control plane, over a `Chain` that runs on the event loop."""

    chain, state = None, "ready"

    def __init__(self, model, cuts=(0, 2, 4), stage_options=None, **settings):
        settings = load_settings(model, **settings)
        super().__init__(inspect_model(settings), settings.pipeline, RayExecutor())
        images = bool(self.model.description.encoder)
        self.chain = Chain(model, cuts, images=images, **stage_options or {})
        self.reset()

    def reset(self, blocks=64, budget=100, fault=lambda: False, cached=0):
        """`fault` is asked before each step whether the stages are lost, with all their KV."""
        self.scheduler, self._fault = Scheduler(blocks, 2, budget, 8, self.chain.pools()), fault
        self._switch = functools.partial(self.scheduler.switch, blocks, 2, budget, cached=cached)
        self._switch()
        self._listeners, self.losses = {}, 0
        self._wipe()

    def generator(self, folder=None):
        """`folder` has another tokenizer or generation config for the same weights."""
        self.model = self.model._replace(
            source=ModelSource.find(str(folder or self.settings.model.model))
        )
        generator = Generator(self, self.settings.model)
        load_text(generator, self)
        return generator

    async def available(self):
        pass

    def submit(self, request, listener):
        self.scheduler.add(request)
        self._listeners[request] = listener
        asyncio.get_running_loop().call_soon(self._work)

    def abort(self, *requests):
        for request in requests:
            self.scheduler.abort(request)

    def _wipe(self):
        self.chain.allocate(self.scheduler.kv.main.total, self.scheduler.pools)

    def _work(self):
        batches = list(iter(self.scheduler.next_batch, None))
        for batch in batches:
            if self._fault():
                self.losses += 1
                self.scheduler.interrupt()
                self._switch()
                self._wipe()
                break
            for output in self.scheduler.complete(
                BatchResult(batch.id, self.chain.step(batch.chunks))
            ):
                self._listeners[output.request](output)
        if batches:
            asyncio.get_running_loop().call_soon(self._work)
