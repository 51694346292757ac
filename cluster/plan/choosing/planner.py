"""Choose the devices, their order and the cuts that make the slowest stage fastest."""

import contextlib
from collections.abc import Sequence
from functools import reduce

import numpy as np

from cluster.cache_spec import PoolSpec, Size
from cluster.config import PipelineSettings
from cluster.config.parts import SEQS_PER_STEP
from cluster.errors import CapacityError, ConfigError
from cluster.messages import BLOCK_TOKENS, blocks_for
from cluster.plan.choosing import objectives, search
from cluster.plan.choosing.mirror import with_mirrors
from cluster.plan.choosing.pools import pool_spec
from cluster.plan.choosing.shortfall import explain_shortfall
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription, check_cuts, listed_cuts
from cluster.plan.devices import WORKER_BYTES, Candidates, Device, candidates, devices_of
from cluster.plan.memory import NO_KV, Account, Holding, Load, LoadTable, Seconds, StageLoad
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan, PlannedStage
from cluster.plan.splits.split import LayerRange, given_ranges

_UNFIT_S = 1e9  # A range that does not fit costs this, plus the bytes by which it overflows.
_ANY_BYTES = 2**60
_MOST_DEFAULT_SEQS = 1024
_SLOWDOWN_FOR_LATENCY = 1.25
_KV_TO_WEIGHTS, _FULL_REQUESTS, _SHORT_REQUEST = 8, 4, 1024


def check_settings(model: ModelDescription, settings: PipelineSettings) -> None:
    """Refuse what no cluster could serve, before any is started or asked."""
    context_length(model, settings)
    if settings.split.stage_count:
        _legal_ranges(model, settings, settings.split.stage_count)


def _legal_ranges(
    model: ModelDescription, settings: PipelineSettings, stages: int
) -> list[LayerRange] | None:
    ranges = given_ranges(settings.split, len(model.layers), stages)
    check_cuts(model, (part.start for part in ranges or ()))
    if stages > len(model.cuts) + 1:
        raise ConfigError(f"the model cannot be cut into {stages} stages. {listed_cuts(model)}")
    return ranges


def context_length(model: ModelDescription, settings: PipelineSettings) -> int:
    if (length := settings.model.max_model_len or model.max_positions) > model.max_positions:
        raise ConfigError(f"max_model_len is {length}, but the model's is {model.max_positions}")
    return length


def plan_pipeline(
    model: ModelDescription, nodes: Sequence[Node], settings: PipelineSettings
) -> Plan:
    check_settings(model, settings)
    if settings.split.tp == "auto" and (proposal := propose_degree(model, nodes, settings)):
        return proposal
    plan = _Planner(model, settings, candidates(nodes, settings)).plan()
    return with_mirrors(plan, settings.cache.kv_mirror)


def propose_degree(
    model: ModelDescription, nodes: Sequence[Node], settings: PipelineSettings
) -> Plan | None:
    """The plan with several GPUs a stage that answers soonest at little cost in throughput."""
    most_gpus, plans = max((node.gpus for node in nodes), default=0), []
    for degree in (1, *(degree for degree in model.split_layers if degree <= most_gpus)):
        changes = {"tp": (degree,)} | ({"device": "cuda"} if degree > 1 else {})
        with contextlib.suppress(CapacityError, ConfigError):
            plans.append(plan_pipeline(model, nodes, settings.updated(**changes)))
    limit_s = _SLOWDOWN_FOR_LATENCY * min((plan.slowest_s for plan in plans), default=0)
    fast = [plan for plan in plans if plan.slowest_s <= limit_s]
    fast = plans if settings.cluster.optimize == "latency" else fast
    best = min(fast, key=lambda plan: plan.latency_s, default=None)
    return best if best and best.stages[0].device.ranks > 1 else None


def ranges_for_equal_stages(
    model: ModelDescription, settings: PipelineSettings
) -> tuple[LayerRange, ...]:
    """The cuts for when the machines are not known: equal ranks, with memory to spare."""
    degrees = settings.split.degree_of_each_stage
    machine = Node("any", "any", cores=sum(degrees), memory_bytes=_ANY_BYTES)
    offer = Candidates(devices_of(machine, degrees), len(degrees), in_order=True)
    return _Planner(model, settings, offer).plan().ranges


class _Planner:
    def __init__(
        self, model: ModelDescription, settings: PipelineSettings, offer: Candidates
    ) -> None:
        self._settings, self._offer, self._devices = settings, offer, offer.devices
        self._kinds = [device.kind for device in offer.devices]
        self._by_kind = dict(zip(self._kinds, offer.devices, strict=True))
        self._model, self._for_latency = model, settings.cluster.optimize == "latency"
        self._one_memory = len({device.memories[0] for device in offer.devices}) == 1
        length = context_length(model, settings)
        # KV for one request of full length is required. More helps, up to `max_num_seqs` of them.
        self._least = blocks_for(settings.cache.kv_cache_tokens or length) * BLOCK_TOKENS
        self._request_tokens = min(length, self._least)
        self._pools = self._pools_on(offer.devices)
        self._costs = Costs(model, settings.model.dtype, self._pools.state_slots)

    def plan(self) -> Plan:
        count = self._offer.stages or min(len(self._devices), len(self._model.cuts) + 1)
        if ranges := _legal_ranges(self._model, self._settings, count):
            order = self._order_for(ranges, count)
        else:
            order, ranges = self._order_and_cuts()
        devices = [self._devices[index] for index in order]
        loads = [self._costs.of_stage(device, ranges, i) for i, device in enumerate(devices)]
        holdings = [device.holdings(load) for device, load in zip(devices, loads, strict=True)]
        pools = self._pools_on(devices)
        account = Account(pools, (holding for own in holdings for holding in own))
        capacities = [
            min(account.tokens_beside(Holding(holding.memories, 0, NO_KV)) for holding in own)
            for own in holdings
        ]
        if min(capacities) < self._least:
            closest = list(map(PlannedStage, devices, loads, capacities))
            terms = self._settings, self._costs, self._devices, closest, self._least, pools
            raise CapacityError(explain_shortfall(*terms))
        # A spare takes its memory from the KV pool. A node too small for both gets no spare.
        spares, spare_bytes = {}, self._settings.cluster.spares * WORKER_BYTES
        for stage, device in enumerate(devices):
            spare = Holding(device.memories[:1], spare_bytes, NO_KV)
            if not device.is_gpu and (tokens := account.tokens_beside(spare)) >= self._least:
                capacities[stage], spares[device.node.id] = min(capacities[stage], tokens), spare
        most = self._most_tokens(devices)
        if not any(device.is_gpu for device in devices):
            most = min(most, self._useful_on_cpus(loads))
        return Plan(
            tuple(map(PlannedStage, devices, loads, capacities)),
            tuple(ranges),
            min(*capacities, most) // BLOCK_TOKENS,
            self._least // BLOCK_TOKENS,
            most // BLOCK_TOKENS,
            tuple(device for index, device in enumerate(self._devices) if index not in order),
            tuple(spares.values()),
            self._max_seqs(devices),
            pools,
            bool(self._model.encoder),
            min(layer.chosen_share for layer in self._model.layers),
        )

    def _pools_on(self, devices: Sequence[Device]) -> PoolSpec:
        return pool_spec(self._model, self._settings, self._request_tokens, self._max_seqs(devices))

    def _max_seqs(self, devices: Sequence[Device]) -> int:
        """Running requests are dealt among the stages, and a GPU needs a full step of them.

        Recurrent state is reserved for every request, so there the default does not grow.
        """
        given = self._settings.scheduler
        if given.max_num_seqs or self._model.has_state or not all(d.is_gpu for d in devices):
            return given.max_seqs
        return min(_MOST_DEFAULT_SEQS, SEQS_PER_STEP * len(devices))

    def _most_tokens(self, devices: Sequence[Device]) -> int:
        is_given = self._settings.cache.kv_cache_tokens
        return self._least * (1 if is_given else self._max_seqs(devices))

    def _useful_on_cpus(self, loads: Sequence[StageLoad]) -> int:
        """Once a step reads far more KV than weights, more requests at once add no throughput."""
        token_bytes = max(1, sum(sum(load.token_bytes) for load in loads))
        return max(
            _KV_TO_WEIGHTS * sum(load.weight_bytes for load in loads) // token_bytes,
            _FULL_REQUESTS * self._least,
            _SHORT_REQUEST * self._settings.scheduler.max_seqs,
        )

    def _cost(self, device: Device, load: Load[Size, Seconds]) -> np.ndarray:
        overflows = (
            self._pools.nbytes(self._least, *holding.token_bytes) - self._room(holding)
            for holding in device.holdings(load)
        )
        overflow = reduce(np.maximum, overflows)
        return np.where(overflow > 0, _UNFIT_S + overflow, load.step_s)

    def _room(self, holding: Holding[Size]) -> Size | int:
        # Where all stages draw on one memory, the cuts cannot change whether they fit.
        return _ANY_BYTES if self._one_memory else holding.room

    def _best_order(self, score: search.Score, count: int) -> search.Order:
        indices = range(len(self._devices))
        if self._offer.in_order:
            return tuple(indices)
        # The best device goes last among those taken, where the head is.
        guesses = [tuple(indices)]
        for merit in (lambda d: d.speed.bytes_per_s, lambda d: d.memory_bytes):
            ranked = sorted(indices, key=lambda index: -merit(self._devices[index]))
            guesses.append((*ranked[1:count], ranked[0], *ranked[count:]))
        return search.best_order(score, self._kinds, count, guesses)

    def _order_for(self, ranges: Sequence[LayerRange], count: int) -> search.Order:
        costs = {
            (stage, kind): float(self._cost(device, self._costs.of_stage(device, ranges, stage)))
            for kind, device in self._by_kind.items()
            for stage in range(count)
        }

        def slowest_first(order: search.Order) -> list[float]:
            steps = sorted((costs[at, self._kinds[i]] for at, i in enumerate(order)), reverse=True)
            return [sum(steps)] if self._for_latency else steps

        return self._best_order(slowest_first, count)

    def _order_and_cuts(self) -> tuple[search.Order, list[LayerRange]]:
        may_skip, devices = self._offer.stages is None, self._devices
        loads = {kind: self._costs.of_every_range(device) for kind, device in self._by_kind.items()}
        barred = np.array(
            [0 if layer.can_begin_range else np.inf for layer in self._model.layers] + [0]
        )
        times = [search.table(self._cost(d, loads[d.kind]) + barred, may_skip) for d in devices]
        combine = np.add if self._for_latency else np.maximum
        order = self._best_order(
            lambda order: [search.least([times[index] for index in order], combine)],
            self._offer.stages or len(devices),
        )

        def cut(order: search.Order) -> tuple[float, search.Order, list[LayerRange]]:
            tables, taken = [times[i] for i in order], [devices[i] for i in order]
            slowest, cuts = search.best_cuts(tables)
            if slowest < _UNFIT_S:
                cuts = self._cuts(taken, tables, [loads[device.kind] for device in taken])
            return (
                objectives.trade_off(tables, cuts) if slowest < _UNFIT_S else np.inf,
                tuple(order[position] for position, _, _ in cuts),
                [LayerRange(stage, start, end) for stage, (_, start, end) in enumerate(cuts)],
            )

        merit, order, ranges = cut(order)
        while may_skip and order[1:] and not self._for_latency:
            smallest = min(ranges, key=lambda part: part.end - part.start).stage
            if (without := cut(order[:smallest] + order[smallest + 1 :]))[0] >= merit:
                break
            merit, order, ranges = without
        return order, ranges

    def _cuts(
        self, devices: Sequence[Device], times: objectives.Tables, loads: Sequence[LoadTable]
    ) -> list[search.Cut]:
        if self._for_latency:
            return objectives.for_latency(times)
        kv_tokens, most = [], self._most_tokens(devices)
        for device, load in zip(devices, loads, strict=True):
            each = (
                self._pools.tokens_within(self._room(holding), *holding.token_bytes)
                for holding in device.holdings(load)
            )
            kv_tokens.append(np.clip(reduce(np.minimum, each), 1, most))
        # A GPU's memory is scarce enough to be worth a little speed.
        tie = objectives.NEAR_TIE if all(device.is_gpu for device in devices) else objectives.TIE
        return objectives.for_throughput(times, kv_tokens, tie)
