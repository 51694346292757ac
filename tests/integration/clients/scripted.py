"""The real HTTP application in this process, over a pipeline whose tokens the test supplies."""

import asyncio
import contextlib
import functools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import uvicorn

from cluster.config import load_settings
from cluster.engine.request import Output
from cluster.engine.scheduler import Scheduler
from cluster.errors import GenerationError
from cluster.messages import Sample, blocks_for
from cluster.runtime.executor.ray_executor import RayExecutor
from cluster.runtime.model_info import inspect_model
from cluster.runtime.pipeline import Pipeline
from serving.app import http_app
from serving.core.generation import Generator
from serving.host import load_text
from tests.support import tiny


class ScriptedPipeline(Pipeline):
    """Each request hears `script` at once: token ids, or an error. Past that, it hears nothing.

    A float in it is a pause of so many seconds. `scripts` are used up first, one for each request.
    """

    script, scripts, state = (), (), "ready"

    def submit(self, request, listener):
        self.prompt, self.request = list(request.tokens), request
        self._play(request, listener, iter(self.scripts.pop(0) if self.scripts else self.script))

    def _play(self, request, listener, script):
        for item in script:
            if isinstance(item, float):
                later = asyncio.get_running_loop().call_later
                return later(item, self._play, request, listener, script)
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
def _inspected(model, **settings):
    settings = load_settings(model, served_model_name="tiny", **settings)
    return inspect_model(settings), settings


class Scripted:
    def __init__(self, model, **settings):
        info, settings = _inspected(model, **settings)
        self.pipeline = ScriptedPipeline(info, settings.pipeline, RayExecutor(), replica=3)
        self.pipeline.scheduler = Scheduler(blocks_for(self.pipeline.max_model_len), 1, 64, 8)
        self.generator = Generator(self.pipeline, settings.model)
        load_text(self.generator, self.pipeline)
        self.app = http_app(self.generator, settings.server)

    def says(self, text, *more):
        self.pipeline.script = [*self.generator.tokenizer.encode(text, False), *more]

    def answers(self, *texts):
        """One for each request to come, and each token in an event of its own."""
        encode = self.generator.tokenizer.encode
        self.pipeline.scripts = [
            [*(item for token in encode(text, False) for item in (token, 0.0005)), tiny.EOS]
            for text in texts
        ]

    @property
    def prompt(self):
        """Of the latest request."""
        return self.generator.tokenizer.decode_whole(self.pipeline.prompt)

    @contextlib.contextmanager
    def served(self):
        """Over real HTTP, at the URL that this yields."""
        server = uvicorn.Server(uvicorn.Config(self.app, log_level="error"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                thread.join()

    async def send(self, method, path, prefix="", **options):
        transport = httpx.ASGITransport(self.app, root_path=prefix)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.request(method, prefix + path, **options)

    def run(self, work):
        with ThreadPoolExecutor() as pool:  # Playwright keeps an event loop on the main thread.
            return pool.submit(asyncio.run, work).result()

    def call(self, method, path, **options):
        return self.run(self.send(method, path, **options))

    get = functools.partialmethod(call, "GET")
    post = functools.partialmethod(call, "POST")
