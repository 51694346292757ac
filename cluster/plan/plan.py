"""A finished plan: which device holds which layers, and how much KV they all can keep."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from pydantic import JsonValue

from cluster.cache_spec import PoolSpec
from cluster.config.parts import SEQS_PER_STEP
from cluster.messages import BLOCK_TOKENS
from cluster.plan.costs import Costs
from cluster.plan.devices import Device
from cluster.plan.memory import NO_KV, Holding, StageLoad
from cluster.plan.nodes import Node
from cluster.plan.splits.split import LayerRange

Place = tuple[int, int]  # A stage, and a rank in it.
_MAIN_POOL_ONLY = PoolSpec()


@dataclass(frozen=True)
class PlannedStage:
    device: Device
    load: StageLoad
    kv_capacity_tokens: int  # What its memory could hold. The pool is no larger than the least.
    mirror: Node | None = None  # Where a copy of its KV is kept.
    paged_bytes: int = 0  # Of its weights, those that stay on disk.

    @property
    def holdings(self) -> list[Holding[int]]:
        resident = self.load.weight_bytes - self.paged_bytes
        return self.device.holdings(self.load._replace(weight_bytes=resident))

    def mirrored_on(self, node: Node) -> Holding[int]:
        memories = (node.host,) * self.device.ranks
        return Holding(memories, self.load.state_bytes, self.load.token_bytes)


@dataclass(frozen=True)
class Plan:
    stages: tuple[PlannedStage, ...]
    ranges: tuple[LayerRange, ...]  # In execution order.
    kv_blocks: int
    least_blocks: int  # For one request of full length.
    most_blocks: int  # The largest pool that would be of use.
    left_out: tuple[Device, ...] = ()
    spares: tuple[Holding[int], ...] = ()  # Memory set aside for idle workers.
    max_seqs: int = SEQS_PER_STEP  # `max_num_seqs`, or the default that suits these stages.
    pools: PoolSpec = _MAIN_POOL_ONLY
    has_encoder: bool = False  # For images, on the stage with the embedding.
    chosen_share: float = 1.0  # Of a layer's experts, by one token.
    why_no_mirror: str = ""
    degraded: str = ""  # Why it is slower than the split that it stands in for, if it is.

    @property
    def places(self) -> list[Place]:
        return [(i, rank) for i, s in enumerate(self.stages) for rank in range(s.device.ranks)]

    @property
    def node_ids(self) -> set[str]:
        return {stage.device.node.id for stage in self.stages}

    @property
    def spare_nodes(self) -> set[str]:
        return {holding.memories[0].node_id for holding in self.spares}

    @property
    def mirrors(self) -> list[Holding[int]]:
        return [stage.mirrored_on(stage.mirror) for stage in self.stages if stage.mirror]

    @property
    def holdings(self) -> list[Holding[int]]:
        of_stages = (holding for stage in self.stages for holding in stage.holdings)
        return [*of_stages, *self.spares, *self.mirrors]

    @property
    def addresses(self) -> set[str]:
        """A machine that joins again has a new id, but the same address."""
        return {stage.device.node.address for stage in self.stages}

    @property
    def slowest_s(self) -> float:
        return max(stage.load.step_s for stage in self.stages)

    @property
    def latency_s(self) -> float:
        """For a token to pass through every stage."""
        return sum(stage.load.step_s for stage in self.stages)

    @property
    def kv_tokens(self) -> int:
        return self.kv_blocks * BLOCK_TOKENS

    def loads(self, costs: Costs, nodes: Iterable[Node] = ()) -> list[StageLoad]:
        """Each stage's for another step than the planned one, at the speeds that `nodes` have."""
        speeds, loads = {node.id: node.best_speed for node in nodes}, []
        for index, device in enumerate(stage.device for stage in self.stages):
            if speed := speeds.get(device.node.id):
                device = replace(device, speed=speed.scaled(device.share))
            loads.append(costs.of_stage(device, self.ranges, index))
        return loads

    def filled(self, holdings: Iterable[Holding[int]], blocks: int) -> list[Holding[int]]:
        """With the KV of `blocks` counted as fixed, so that two plans' holdings can be added."""
        return [
            Holding(memories, fixed_bytes + self._pool_bytes(blocks, *token_bytes), NO_KV)
            for memories, fixed_bytes, token_bytes in holdings
        ]

    def kv_bytes(self, stage: int, blocks: int | None = None) -> int:
        """One rank's part of both pools, or at most what `blocks` in use would take of them."""
        blocks = self.kv_blocks if blocks is None else blocks
        return self._pool_bytes(blocks, *self.stages[stage].load.token_bytes)

    def _pool_bytes(self, blocks: int, main: int, window: int) -> int:
        tokens = blocks * BLOCK_TOKENS
        return tokens * main + min(tokens, self.pools.window_tokens(self.kv_tokens)) * window

    def layers_of(self, stage: int) -> list[tuple[int, int]]:
        return [(part.start, part.end) for part in self.ranges if part.stage == stage]

    def layer_set(self, stage: int) -> set[int]:
        return {layer for layers in self.layers_of(stage) for layer in range(*layers)}

    def is_like(self, other: "Plan") -> bool:
        """Whether the same layers are on the same nodes and ranks."""
        a, b = ([stage.device.location for stage in plan.stages] for plan in (self, other))
        return self.ranges == other.ranges and a == b

    def stage_name(self, stage: int) -> str:
        layers = " and ".join(f"{start}-{end - 1}" for start, end in self.layers_of(stage))
        return f"stage {stage} (layers {layers}) on node {self.stages[stage].device.node.address}"

    def summary(self) -> str:
        addresses = [self.stages[part.stage].device.node.address for part in self.ranges]
        spans = [f"{part.start}-{part.end - 1}" for part in self.ranges]
        if len(set(addresses)) == 1:
            return f"layers {', '.join(spans)} on {addresses[0]}"
        return "layers " + ", ".join(f"{s} on {a}" for s, a in zip(spans, addresses, strict=True))

    def describe(self) -> list[dict[str, JsonValue]]:
        """`stages` as `/v1/pipeline` gives them. Memory and time are the whole stage's."""
        entries = list[dict[str, JsonValue]]()
        for part in self.ranges:
            stage = self.stages[part.stage]
            device, load = stage.device, stage.load
            kv_bytes = self.kv_bytes(part.stage) + load.state_bytes
            entries.append(
                {
                    "node_id": device.node.id,
                    "pids": [],
                    "threads": device.threads,
                    "start_layer": part.start,
                    "end_layer": part.end,
                    "has_embedding": part.start == 0,
                    "has_lm_head": part is self.ranges[-1],
                    "stage": part.stage,
                    "address": device.node.address,
                    "device": "cuda" if device.is_gpu else "cpu",
                    "device_name": device.name,
                    "tp": device.ranks,
                    "weight_bytes": load.weight_bytes - load.state_bytes,
                    "kv_bytes": kv_bytes,
                    "kv_capacity_tokens": stage.kv_capacity_tokens,
                    "mirror_address": stage.mirror.address if stage.mirror else None,
                    "mirror_bytes": device.ranks * kv_bytes if stage.mirror else 0,
                    "paged_bytes": stage.paged_bytes,
                    "predicted_step_ms": round(1e3 * load.step_s, 3) if device.node.speed else None,
                }
            )
        return entries
