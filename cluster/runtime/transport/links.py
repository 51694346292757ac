"""Open a connection to another process, by the best link that reaches it, and serve its calls."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from cluster.runtime.transport import relay
from cluster.runtime.transport.connection import (
    Connection,
    Endpoint,
    Link,
    OnBytes,
    Stream,
    ignore,
    wait_for,
)
from cluster.runtime.transport.peer import (
    Answer,
    Call,
    LinkError,
    Peer,
    decode_call,
    encode_call,
    encoder,
)
from cluster.runtime.transport.tcp import TcpLink

LINKS: dict[str, Link] = {"socket": TcpLink(), "ray": relay.RayLink()}  # The best first.


class Offer(Call[Endpoint | None]):
    link: str
    request: bytes
    timeout_s: float


class Connector:
    """It tries no link again that has failed, since behind a firewall each try takes seconds."""

    def __init__(self, setting: str, timeout_s: float, on_bytes: OnBytes = ignore) -> None:
        self._timeout_s, self._on_bytes = timeout_s, on_bytes
        self._links = {name: link for name, link in LINKS.items() if link.is_allowed(setting)}

    def open(self, peer: Peer, request: Call[None]) -> Connection:
        """The peer's handler of `request` is given the other end too."""
        encoded, timeout_s = encode_call(request)[0], self._timeout_s
        for name, link in list(self._links.items()):
            if endpoint := self._result(peer.ask(Offer(name, encoded, timeout_s))):
                with contextlib.suppress(OSError):
                    stream = link.take(peer, endpoint, timeout_s)
                    return Connection(stream, name, timeout_s, self._on_bytes)
            self._links.pop(name, None)
        raise LinkError("no link reaches it")

    def _result(self, answer: Future[Answer]) -> Answer:
        wait_for(lambda wait_s: wait([answer], wait_s).done, self._timeout_s, self._on_bytes)
        return answer.result()


class Service:
    """What a `Peer` calls. Several threads may do so at once."""

    def __init__(self, host: str) -> None:
        self.host = host

    def handler_of(self, call: Call[Answer]) -> Callable[..., Answer]:
        return getattr(self, call.handler)

    def handle(self, encoded: bytes, peers: Sequence[Peer] = ()) -> bytes:
        call = decode_call(encoded, peers)
        return encoder.encode(self.handler_of(call)(call))

    def on_offer(self, call: Offer) -> Endpoint | None:
        handler = self.handler_of(request := decode_call(call.request))

        def serve(stream: Stream) -> None:
            with contextlib.closing(Connection(stream, call.link, call.timeout_s)) as connection:
                try:
                    handler(request, connection)
                except Exception as error:
                    connection.refuse(error)

        try:
            return LINKS[call.link].offer(self.host, call.timeout_s, serve)
        except OSError:  # Behind NAT, the node's address cannot be bound.
            return None

    on_deliver, on_collect = staticmethod(relay.deliver), staticmethod(relay.collect)
