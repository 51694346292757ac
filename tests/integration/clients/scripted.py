"""The real HTTP application in this process, over a pipeline whose tokens the test supplies."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import httpx

from cluster.config import load_settings
from cluster.engine.request import Output
from cluster.engine.scheduler import Scheduler
from cluster.errors import GenerationError
from cluster.messages import Sample
from cluster.runtime.executor.ray_executor import RayExecutor
from cluster.runtime.model_info import inspect_model
from cluster.runtime.pipeline import Pipeline
from serving.app import http_app
from serving.core.generation import Generator


class ScriptedPipeline(Pipeline):
    """Each request hears `script` at once: token ids, or an error. Past that, it hears nothing."""

    script, state = (), "ready"

    def submit(self, request, listener):
        for item in self.script:
            if isinstance(item, GenerationError):
                return listener(Output(request, Sample(0, error=str(item)), "error"))
            if isinstance(item, Exception):
                return listener(item)
            request.tokens.append(item)
            finish = "length" if len(request.tokens) == request.max_length else None
            finish = "stop" if item in request.stop_ids else finish
            listener(Output(request, Sample(item, -0.5), finish))
            if finish:
                break
        return None

    def abort(self, *requests):
        pass


@functools.cache
def _inspected(model):
    settings = load_settings(model, served_model_name="tiny")
    return inspect_model(settings), settings


class Scripted:
    def __init__(self, model):
        info, settings = _inspected(model)
        self.pipeline = ScriptedPipeline(info, settings.pipeline, RayExecutor(), replica=3)
        self.pipeline.scheduler = Scheduler(128, 1, 64, 8)
        self.generator = Generator(self.pipeline)
        self.generator.load_tokenizer()
        self.app = http_app(self.generator, settings.server)

    def says(self, text, *more):
        self.pipeline.script = [*self.generator.tokenizer.encode(text, False), *more]

    async def send(self, method, path, prefix="", **options):
        transport = httpx.ASGITransport(self.app, root_path=prefix)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.request(method, prefix + path, **options)

    def call(self, method, path, **options):
        with ThreadPoolExecutor() as pool:  # Playwright keeps an event loop on the main thread.
            return pool.submit(asyncio.run, self.send(method, path, **options)).result()

    get = functools.partialmethod(call, "GET")
    post = functools.partialmethod(call, "POST")
