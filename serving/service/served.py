"""One listing in a front: its HTTP application, its tokenizer and its client of the engines."""

import asyncio
import gc
import logging
from importlib import import_module

from cluster.checkpoint import small_files
from cluster.config import Settings
from cluster.errors import PipelineError, one_line
from cluster.runtime.membership.view import View
from serving.app import http_app
from serving.core.generation import Generator
from serving.deploy.shutdown import Shutdown
from serving.engines import tcp
from serving.engines.client import Engines, Whereabouts
from serving.monitoring.members import Members

logger = logging.getLogger("stagecoach")

_LOADING = "this machine is loading the tokenizer"
_RETRY_S = 2


class Served:
    def __init__(self, listing: str, settings: Settings, members: Members, is_open: bool) -> None:
        """Unless it `is_open`, it answers only clients on this machine."""
        self.listing, self.settings, self.is_open = listing, settings.server, is_open
        self.engines = Engines(settings, settings.server.route_prefix, tcp.connect)
        self._generator, self.shutdown = (
            Generator(self.engines, settings.model),
            Shutdown(self.engines),
        )
        self.app = http_app(self._generator, settings.server, self.engines.look, members)
        self.app.add_middleware(self.shutdown.middleware)
        self.is_stopping = False
        self.engines.hold(_LOADING)
        self._loading = asyncio.create_task(self._load())

    def follow(self, view: View) -> None:
        note = view.servers.get(self.listing)
        ports, why = (note.engine_ports, note.detail) if note else ({}, view.why_no_server)
        was_served = self.listing in view.served
        self.engines.follow(Whereabouts(view.head_host, view.pin, ports, was_served, why))

    def stop(self, wait_s: float) -> None:
        """Calling it again changes nothing, unless `wait_s` is shorter."""
        self.is_stopping = True
        self.shutdown.begin(wait_s)

    def close(self) -> None:
        self._loading.cancel()

    async def _load(self) -> None:
        """Now and not at the first request, which may come during a failover."""
        said = ""
        while True:
            try:
                await self._load_text()
                gc.freeze()  # Scanning all that was imported would stall streams.
                self.engines.hold("")
                return
            except PipelineError:  # The engine was lost, or has no files yet.
                pass
            except Exception as error:
                why = f"this machine cannot load the tokenizer: {one_line(error)}"
                self.engines.hold(why, is_stuck=True)
                if why != said:
                    logger.warning("%s", said := why)
            await asyncio.sleep(_RETRY_S)

    async def _load_text(self) -> None:
        await asyncio.to_thread(import_module, "cluster.checkpoint.tokenizer")
        while not (replica := next((one for one in self.engines.replicas if one.status), None)):
            await self.engines.changed()
        hello = self.engines.hello
        assert hello
        if not (folder := await asyncio.to_thread(hello.source.local_folder)):
            files = await replica.small_files()
            folder = await asyncio.to_thread(small_files.store, hello.source, files)
        text = hello.chat_template, hello.vocab_size, hello.why_no_images
        await asyncio.to_thread(self._generator.load, folder, *text)
