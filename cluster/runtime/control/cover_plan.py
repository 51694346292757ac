"""Which bytes one machine's loss would take, and which node should copy them. Pure functions."""

import ipaddress
from collections.abc import Collection, Mapping
from typing import NamedTuple

from cluster.checkpoint.copies import SPARE_BYTES
from cluster.plan.plan import Plan
from cluster.runtime.transport.stock import Piece, Share, Stock


class Exposure(NamedTuple):
    """Of one node's loss."""

    missing_bytes: int  # That no other node has.
    unplaced_bytes: int  # Of those, what no node will copy.
    short_bytes: dict[str, int]  # Of each disk that could not take its new layers, by node.


class CoverPlan(NamedTuple):
    orders: dict[str, list[Piece]]
    pending_bytes: int
    exposures: dict[str, Exposure]


class Disks:
    """The nodes' stocks, by id. `everyone` also has the nodes that gave none."""

    def __init__(self, stocks: Mapping[str, Stock], everyone: Collection[str]) -> None:
        self.stocks, self.everyone = stocks, frozenset(everyone)
        self.totals = {p: s.total_bytes for own in stocks.values() for p, s in own.shares.items()}
        # If all the nodes share one machine, only a node can be lost, and the disk stays.
        self._has_machines = len({stock.machine for stock in stocks.values()}) > 1

    def share(self, node_id: str, piece: Piece) -> Share:
        return self.stocks[node_id].shares.get(piece) or Share(self.totals[piece], 0)

    def lost_with(self, node_id: str, server: str) -> frozenset[str]:
        """The nodes whose loss takes what this node keeps on that server's disk, or on its own."""
        owners = {node_id, *(i for i, stock in self.stocks.items() if server in stock.names)}
        if server and owners == {node_id} and not _is_address(server):
            return self.everyone  # That name may be any node's.
        machines = {self.stocks[owner].machine for owner in owners if self._has_machines}
        return frozenset(owners | {i for i, s in self.stocks.items() if s.machine in machines})

    def kept_bytes(self, piece: Piece, lost: str) -> int:
        """The most that one other node would still have."""
        shares = ((i, self.share(i, piece)) for i in self.stocks)
        kept = (s.held_bytes for i, s in shares if lost not in self.lost_with(i, s.server))
        return max(kept, default=0)

    def risks(self, piece: Piece) -> frozenset[str]:
        """The nodes whose loss would leave nobody with all of it."""
        shares = ((i, self.share(i, piece)) for i in self.stocks)
        holdings = (self.lost_with(i, s.server) for i, s in shares if not s.lacking_bytes)
        return self.everyone.intersection(*holdings)

    def to_copy(self, node_id: str, piece: Piece) -> int:
        share = self.share(node_id, piece)
        return share.total_bytes if share.is_in_file else share.lacking_bytes


def plan_cover(
    disks: Disks, after: Mapping[str, Plan | None], takers: Collection[str]
) -> CoverPlan:
    """`after` is the plan that would follow each node's loss. Only `takers` get copies."""
    room = {
        i: s.room.free_bytes - s.room.reserve_bytes for i, s in disks.stocks.items() if s.shares
    }
    room = {i: nbytes for i, nbytes in room.items() if i in takers}
    lost_with = {i: disks.lost_with(i, disks.stocks[i].cache_server) for i in room}
    orders, pending = {i: list[Piece]() for i in room}, 0
    at_risk = {piece: risks for piece in sorted(disks.totals) if (risks := disks.risks(piece))}
    left = dict(at_risk)
    # Each node first gets what it would need, and then what had no room where it would be needed.
    for only_heirs in True, False:
        for piece in left:
            if sum(disks.share(i, piece).held_bytes for i in disks.stocks) < disks.totals[piece]:
                continue
            heirs = {_heir(after.get(lost), piece) for lost in left[piece]}
            costs = {i: disks.to_copy(i, piece) for i in room if i in heirs or not only_heirs}
            for node_id in sorted(costs, key=lambda i: (costs[i], -room[i], i)):
                if costs[node_id] <= room[node_id] and not left[piece] <= lost_with[node_id]:
                    orders[node_id].append(piece)
                    room[node_id] -= costs[node_id]
                    pending += costs[node_id]
                    left[piece] &= lost_with[node_id]

    def exposure(lost: str) -> Exposure:
        pieces = (piece for piece, risks in at_risk.items() if lost in risks)
        missing = {piece: disks.totals[piece] - disks.kept_bytes(piece, lost) for piece in pieces}
        unplaced = sum(nbytes for piece, nbytes in missing.items() if lost in left[piece])
        return Exposure(sum(missing.values()), unplaced, _short(disks, lost, after.get(lost)))

    return CoverPlan(orders, pending, {lost: exposure(lost) for lost in disks.everyone})


def _short(disks: Disks, lost: str, plan: Plan | None) -> dict[str, int]:
    """A stage loads from its own disk, so that must take all its layers, and any that it pages."""
    others = {i: stock for i, stock in disks.stocks.items() if i != lost and stock.shares}
    in_files = {p for stock in others.values() for p, s in stock.shares.items() if s.is_in_file}
    heirs, short = {piece: _heir(plan, piece) for piece in disks.totals}, {}
    for node_id, stock in others.items():
        needed = sum(disks.share(node_id, p).lacking_bytes for p in heirs if heirs[p] == node_id)
        stages = plan.stages if plan else ()
        needed += sum(stage.paged_bytes for stage in stages if stage.device.node.id == node_id)
        free = stock.room.free_bytes - SPARE_BYTES
        if in_files == disks.totals.keys():  # It may then drop its other copies.
            copies = (
                s for p, s in stock.shares.items() if heirs[p] != node_id and not s.is_in_file
            )
            free += sum(share.held_bytes for share in copies)
        if needed > max(0, free):
            short[node_id] = needed - free
    return short


def _heir(plan: Plan | None, piece: Piece) -> str | None:
    """The node that runs it in that plan."""
    if not plan:
        return None
    layer = 0 if piece.is_draft else piece.layer
    layers = next((one for one in plan.ranges if layer < one.end), plan.ranges[-1])
    return plan.stages[layers.stage].device.node.id


def _is_address(server: str) -> bool:
    try:
        ipaddress.ip_address(server)
    except ValueError:
        return False
    return True
