"""Calls to another process. Each is MessagePack, checked against its type when it is decoded."""

import asyncio
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from types import GenericAlias, UnionType
from typing import ClassVar, Generic, TypeVar, get_args

import msgspec

from cluster.errors import PipelineError

Answer = TypeVar("Answer")


class WorkerError(PipelineError):
    """A call to a worker failed: it raised, or the worker is dead or cannot be reached."""


class LinkError(WorkerError):
    """A connection broke, or fell silent."""


class Call(msgspec.Struct, Generic[Answer]):
    """A subclass declares a call. `class WarmUp(Call[None])` is answered by `on_warm_up`."""

    is_idempotent: ClassVar[bool] = False  # If so it is retried, and outlasts a network's hiccup.
    handler: ClassVar[str]
    answer_type: ClassVar[type]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.handler = "on_" + re.sub("(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
        [cls.answer_type] = get_args(vars(cls)["__orig_bases__"][0])
        if _CALLS.setdefault(cls.handler, cls) is not cls:
            raise TypeError(f"two calls are named {cls.__name__}")


_CALLS: dict[str, type[Call]] = {}


class Peer(ABC):
    """Another process. A call may raise `WorkerError` or never return, and may hold peers."""

    @abstractmethod
    def ask(self, call: Call[Answer]) -> Future[Answer]: ...

    @abstractmethod
    def tell(self, call: Call[None]) -> None:
        """It waits for nothing, and may arrive late, twice or out of order."""

    @abstractmethod
    def kill(self) -> None: ...

    async def call(self, call: Call[Answer]) -> Answer:
        return await asyncio.wrap_future(self.ask(call))


def encode_call(call: Call[Answer]) -> tuple[bytes, list[Peer]]:
    """The message holds each peer as its index in the list, so one that comes twice stays one."""
    peers: dict[Peer, int] = {}

    def as_data(value: object) -> object:
        if not isinstance(value, Peer):
            return _as_data(value)
        return peers.setdefault(value, len(peers))

    return msgspec.msgpack.encode((call.handler, call), enc_hook=as_data), list(peers)


def decode_call(encoded: bytes, peers: Sequence[Peer] = ()) -> Call:
    def from_data(kind: type, value: object) -> object:
        return peers[value] if kind is Peer and isinstance(value, int) else _from_data(kind, value)

    handler, fields = msgspec.msgpack.decode(encoded, type=tuple[str, msgspec.Raw])
    return msgspec.msgpack.decode(fields, type=_CALLS[handler], dec_hook=from_data)


@functools.cache
def decoder(kind: type | UnionType | GenericAlias | None) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(kind, dec_hook=_from_data)


def _as_data(value: object) -> list[int]:
    if not isinstance(value, range):
        raise TypeError(f"a message cannot hold {type(value).__name__}")
    return list(value)


def _from_data(kind: type, value: object) -> range:
    if kind is not range or not isinstance(value, list):
        raise TypeError(f"expected {kind.__name__}")
    return range(value[0], value[-1] + 1) if value else range(0)


encoder = msgspec.msgpack.Encoder(enc_hook=_as_data)
