"""The Ray calls that carry data to a worker, from the engine or from another worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cluster.kv_messages import KVQuery, Pool


@dataclass(frozen=True)
class Peer:
    """Methods that return something return a Ray object reference."""

    actor: Any

    def send_batch(self, epoch: int, position: int, message: bytes) -> None:
        self.actor.receive_batch.remote(epoch, position, message)

    def send_edits(self, epoch: int, message: bytes) -> None:
        self.actor.receive_edits.remote(epoch, message)

    def send_follow(self, epoch: int, message: bytes) -> None:
        self.actor.follow.remote(epoch, message)

    def results(self, epoch: int) -> Any:
        return self.actor.results.remote(epoch)

    def read_kv(self, key: int, query: KVQuery) -> Any:
        """A mirror answers this too."""
        return self.actor.read_kv.remote(key, query)

    def offer_kv(self, key: int, queries: Sequence[KVQuery], timeout_s: float) -> Any:
        """And this."""
        return self.actor.offer_kv.remote(key, queries, timeout_s)

    def read_blocks(self, epoch: int, pool: Pool, blocks: list[int], by_tcp: bool) -> Any:
        return self.actor.read_blocks.remote(epoch, pool, blocks, by_tcp)

    def ping(self, wait_s: float) -> Any:
        return self.actor.ping.remote(wait_s)
