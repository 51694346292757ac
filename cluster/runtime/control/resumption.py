"""Start as a recovery does, for a model that another engine was serving: with whatever there is."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

from cluster.config import PipelineSettings
from cluster.errors import CapacityError, ConfigError
from cluster.plan.choosing.context_fit import plan_with_longest_context
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.description import ModelDescription
from cluster.plan.nodes import Node, allowed, nodes_of_replica
from cluster.plan.plan import Plan
from cluster.plan.running.degraded import best_effort
from cluster.runtime.control.recovery import Recovery
from cluster.runtime.control.supervisor import Supervisor

CAUSE = "the model is being started again"


class Resumption(Recovery):
    def __init__(self, supervisor: Supervisor, replica: int, on_folder: Callable[[], None]) -> None:
        """`on_folder` is called once the model's config and tokenizer are on this machine."""
        super().__init__(supervisor, CAUSE)
        self._replica, self._on_folder = replica, on_folder
        self._has_folder = self._has_plan = False

    async def _plans(self) -> list[Plan]:
        supervisor, registry = self._supervisor, self._supervisor.registry
        cluster, model, settings = (
            supervisor.executor.cluster,
            supervisor.model,
            supervisor.settings,
        )
        if not self._has_folder:
            await cluster.fetch_folder(model, settings.cluster)
            self._has_folder = True
            self._on_folder()
        held, alive = supervisor.pool.node_ids, await registry.alive()
        registry.forget_all_but(held)  # The last engine's workers may have held their memory then.
        share = nodes_of_replica(alive, settings, self._replica)
        nodes = allowed(await registry.usable(held, share), settings)
        if not self._has_plan:
            await cluster.check_weights(model, settings.cluster)
            terms = model.description, nodes, settings
            settings = await supervisor.executor.run_blocking(_with_context, *terms)
        propose = partial(_plan, model.description, settings, cluster.is_private(alive))
        plans = await supervisor.plans_on(nodes, propose, settings)
        if not self._has_plan:
            self._has_plan = True
            supervisor.size_for(plans[0], settings)
            return plans[:1]  # The others may have pools of other sizes.
        return plans


def _with_context(
    model: ModelDescription, nodes: Sequence[Node], settings: PipelineSettings
) -> PipelineSettings:
    """The last engine's `max_model_len` should be given, since its streams may need all of it."""
    with contextlib.suppress(CapacityError, ConfigError):
        if not settings.model.max_model_len:
            return plan_with_longest_context(model, nodes, settings)[1]
    return settings


def _plan(
    model: ModelDescription, settings: PipelineSettings, is_private: bool, nodes: Sequence[Node]
) -> Plan:
    with contextlib.suppress(CapacityError):
        if is_private:  # No machine will come, so stages share cores as at the first start.
            return plan_pipeline(model, nodes, settings)
    return best_effort(model, None, nodes, settings)
