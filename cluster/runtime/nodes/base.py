"""What the control plane may ask about a cluster's nodes."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from cluster.checkpoint.source import ModelSource
from cluster.config import PipelineSettings
from cluster.config.parts import ClusterSettings
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.runtime.model_info import ModelInfo

Knock = Callable[[], Awaitable[bool]]  # Whether a node's kernel has answered. It may never return.


class StartupPlan(NamedTuple):
    plan: Plan
    nodes: list[Node]  # As surveyed.
    settings: PipelineSettings  # With the split that a shard folder implies.
    upgraded: Collection[str] = ()  # The ids of nodes that were left out for that.


class Cluster(Protocol):
    """Any of these may raise `PipelineError`."""

    async def first_plan(
        self,
        model: ModelInfo,
        settings: PipelineSettings,
        replica: int,
        report: Callable[[str], None],
    ) -> StartupPlan:
        """Waits up to `node_wait` for enough nodes, and `report`s what it is doing."""

    async def fetch_folder(self, model: ModelInfo, settings: ClusterSettings) -> None:
        """Get the model's config and tokenizer to this machine. `first_plan` does that too."""

    def is_private(self, nodes: Sequence[Node]) -> bool:
        """Whether they are a Ray of our own, which no machine can join."""

    async def check_weights(self, model: ModelInfo, settings: ClusterSettings) -> None:
        """Raises `ModelError` if no node can get them."""

    async def loss(self) -> str:
        """Returns only if the cluster as a whole dies, with the reason."""

    async def nodes(self, use_gpus: bool) -> list[Node]:
        """The nodes not yet declared dead, with all their resources."""

    async def free_nodes(self, use_gpus: bool) -> list[Node]:
        """The same nodes, with only the cores and GPUs that nobody has reserved."""

    async def draining(self) -> set[str]:
        """The ids of the nodes that are about to be taken away."""

    async def refuse_drain(self, node_ids: set[str], why: str) -> None:
        """Tell whoever is draining these nodes that the pipeline cannot do without them."""

    async def survey(self, node: Node, settings: ClusterSettings, timed: bool) -> Node:
        """`node` with its real free memory and its speed: if not `timed`, any that it last had."""

    async def door(self, node_id: str) -> Knock | None:
        """None for the machine on which the engine runs."""

    async def ping(self, node_id: str) -> None:
        """Returns once the node has run a trivial task, which may be never."""

    async def rank_folders(
        self, source: ModelSource, nodes: Sequence[Node], timeout_s: float
    ) -> dict[str, set[int]]:
        """The shards that each node has, by its id. A node that does not answer has none."""
