"""Fronts and engines in one loop, with each message encoded as it is on a socket."""

import asyncio

from cluster.errors import PipelineError
from cluster.runtime.transport.peer import decoder, encoder
from serving.engines.messages import Hello, ToEngine, ToFront, Tokens
from serving.engines.port import EnginePort


class End:
    def __init__(self, site, received):
        self.site, self.inbox, self.decoder = site, asyncio.Queue(), decoder(received)

    def send(self, message):
        self.site.carry(message, self.other.inbox)

    async def receive(self):
        if (data := await self.inbox.get()) is None:
            raise PipelineError("the connection to its engine has ended")
        return self.decoder.decode(data)

    def close(self):
        self.inbox.put_nowait(None)
        if not self.site.is_silent:
            self.other.inbox.put_nowait(None)


class Site:
    """An engine's port. After so many `tokens` it falls silent, and calls `on_silence`."""

    def __init__(self, pipeline, route="/"):
        model, self.pipeline = pipeline.model, pipeline
        why = None if model.description.encoder else model.why_no_images
        hello = Hello(route, model.source, None, model.description.vocab_size, why)
        self.port, self.ends, self.carried = EnginePort(pipeline, hello), [], []
        self.tokens, self.on_silence, self.is_silent = 10**9, lambda: None, False

    def carry(self, message, inbox):
        if self.is_silent:
            return
        if isinstance(message, Tokens):
            message = Tokens(message.outputs[: self.tokens])
            self.tokens -= len(message.outputs)
        self.carried.append(message)
        inbox.put_nowait(encoder.encode(message))
        if not self.tokens:
            self.is_silent = True
            asyncio.get_running_loop().call_later(0.01, self.on_silence)

    def of_kind(self, kind):
        return [message for message in self.carried if isinstance(message, kind)]

    def accept(self):
        near, far = End(self, ToFront), End(self, ToEngine)
        near.other, far.other = far, near
        self.ends.append((near, asyncio.create_task(self.port.serve(far))))
        return near

    def hang_up(self):
        for end, _ in self.ends:
            end.close()


class Sites(dict):
    """By host and port."""

    async def connect(self, host, port):
        if (host, port) not in self:
            raise PipelineError(f"its engine at {host} port {port} cannot be reached")
        return self[host, port].accept()
