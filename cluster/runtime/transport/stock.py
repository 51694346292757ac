"""What a node's keeper has on its disks, and the call that tells it what else to copy."""

from typing import NamedTuple

from cluster.checkpoint.copies import Room
from cluster.runtime.transport.peer import Call


class Piece(NamedTuple):
    """One layer's tensors in one file."""

    is_draft: bool
    filename: str
    layer: int


class Share(NamedTuple):
    """What one node has of a piece."""

    total_bytes: int
    held_bytes: int
    is_in_file: bool = False  # Otherwise in copies.
    server: str = ""  # Whose disk it is on, if that is mounted over the network.

    @property
    def lacking_bytes(self) -> int:
        return self.total_bytes - self.held_bytes


class Stock(NamedTuple):
    """With any `shares`, the node has the small files too."""

    shares: dict[Piece, Share]
    room: Room
    machine: str
    names: set[str]  # Its addresses and its host name.
    cache_server: str = ""  # As in a share, for the copies that it will make.
    begun_bytes: int = 0  # Of the tensor that it is copying.
    trouble: str = ""


class Keep(Call[Stock | None]):
    """It replaces the last order. The answer is None until the node has checked its files."""

    pieces: list[Piece]
    epoch: int  # A new chain has made copies of its own, so the disk is looked at again.
