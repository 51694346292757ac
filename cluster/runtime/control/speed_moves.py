"""Move layers for a lasting gain in speed, and move them back if the gain does not come."""

import asyncio
import contextlib
from collections.abc import Sequence
from statistics import median

from cluster.errors import StagecoachError
from cluster.plan.choosing.objectives import NEAR_TIE
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.running import balance, replan
from cluster.runtime.control import choices
from cluster.runtime.control.migration import Proposal, move
from cluster.runtime.control.ratings import SAMPLES, Ratings
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.control.trials import SAME_NODES, Holds, Record, Trial
from cluster.runtime.executor.chain import Chain

_GAIN = 1.25  # In all samples but one, both at the planner's step and at the real ones.
_LEAST_GAIN = 1.1  # In every sample. It is enough after a real change, or a machine's return.
_REAL_CHANGE = 1.6  # In a node's speed. Noise seldom gives so much for so long.
_RETURN_MAY_COST = 1.3  # A machine also brings back room for KV, and for copies of it.
_FAILED_S, _IN_VAIN_S = 120, 900  # Before such a move is first tried again.
_AS_ASKED = "the split that was asked for fits again"


class SpeedMoves:
    def __init__(self, supervisor: Supervisor, ratings: Ratings) -> None:
        self._supervisor, self._ratings, self._clock = supervisor, ratings, supervisor.clock
        self._trial: Trial | None = None
        self._holds, self._times_seen = Holds(), 0

    async def run_forever(self) -> None:
        supervisor = self._supervisor
        while True:
            chain = supervisor.serving
            await asyncio.sleep(supervisor.settings.cluster.rebalance_after / (SAMPLES - 1))
            self._ratings.take_sample()
            is_steady = chain is supervisor.serving and not supervisor.changing.locked()
            if not is_steady or chain.plan.degraded:
                self._times_seen = 0
                continue
            with contextlib.suppress(StagecoachError):  # A move records its own failure.
                await self._judge(chain)
                if chain is supervisor.serving and len(await supervisor.registry.alive()) > 1:
                    await self._consider(chain)

    @property
    def _record(self) -> Record:
        supervisor = self._supervisor
        return Record(supervisor.serving.plan, self._ratings.samples, supervisor.settings)

    async def _consider(self, chain: Chain) -> None:
        ratings = self._ratings
        is_fresh = await ratings.refresh(await ratings.nodes())
        proposal = await self._better(chain, nodes := await ratings.nodes())
        self._times_seen = self._times_seen + 1 if proposal else 0
        if not proposal or (self._times_seen < SAMPLES and not self._is_shown(proposal)):
            return
        self._times_seen = 0
        if not is_fresh:
            await ratings.time(nodes, is_second_look=True)
            proposal = await self._better(chain, nodes := await ratings.nodes())
        if proposal:
            await self._try(chain, proposal, nodes)

    def _is_shown(self, proposal: Proposal) -> bool:
        """Whether the steps alone have shown the gain, and so for long enough already."""
        is_among_ours = proposal.plan.node_ids <= self._supervisor.serving.plan.node_ids
        return is_among_ours and proposal.reason != _AS_ASKED

    async def _better(self, chain: Chain, nodes: Sequence[Node]) -> Proposal | None:
        supervisor, record = self._supervisor, self._record
        current, samples, settings = record
        if chain is not supervisor.serving:
            return None
        rated = self._ratings.rated(nodes)
        if replan.falls_short(current, settings):
            for plan in await choices.best_plans(supervisor, rated):
                if not replan.falls_short(plan, settings):
                    return Proposal(plan, _AS_ASKED)
        if not current.node_ids <= {node.id for node in nodes}:
            return None
        held = self._holds.held(record, self._clock.monotonic()) - current.node_ids
        may_stay = SAME_NODES not in held and len(samples) == SAMPLES
        offered = [node for node in rated if node.id not in held]
        if not may_stay and len(offered) == len(current.node_ids):
            return None
        for plan in await choices.best_plans(supervisor, offered):
            is_allowed = may_stay or not plan.node_ids <= current.node_ids
            is_short = replan.falls_short(plan, settings) and len(plan.stages) < len(current.stages)
            if is_allowed and not is_short and (ratio := self._gain(record, plan, nodes)):
                return Proposal(plan, f"steps should be {ratio:.1f} times as fast")
        return None

    def _gain(self, record: Record, plan: Plan, nodes: Sequence[Node]) -> float | None:
        """What the recent samples promise, if that is worth a move."""
        current, samples, settings = record
        terms = self._supervisor.model.description, settings, current, plan
        planned, real = [], []
        for own in [[sample] for sample in samples] or [[]]:
            rated = balance.rated(current, own, nodes)
            planned.append(balance.gain(*terms, rated))
            real.append(balance.gain(*terms, rated, *own))
        ratio = min(median(planned), median(real))
        change = balance.change_since(current, balance.rated(current, samples, nodes))
        if change >= _REAL_CHANGE or self._is_return(plan):
            is_enough = ratio >= _LEAST_GAIN
        else:  # This is asked for ever, so noise would in the end lift a median over any bar.
            is_enough = sum(min(pair) < _GAIN for pair in zip(planned, real, strict=True)) < min(
                2, len(real)
            )
        return ratio if is_enough and min(real) >= _LEAST_GAIN else None

    def _is_return(self, plan: Plan) -> bool:
        """To the machines that served until one was lost."""
        supervisor = self._supervisor
        return supervisor.serving.plan.addresses < plan.addresses == supervisor.chosen.addresses

    async def _try(self, chain: Chain, proposal: Proposal, nodes: Sequence[Node]) -> None:
        least_gain = 1 / _RETURN_MAY_COST if self._is_return(proposal.plan) else NEAR_TIE
        trial = Trial(self._record, nodes, proposal.plan, least_gain)
        try:
            has_moved = await self._move(chain, proposal)
        except StagecoachError:
            self._holds.add(trial.changes, trial.before, self._clock.monotonic(), _FAILED_S)
            raise
        if has_moved:
            self._trial = trial if trial.before.samples and proposal.reason != _AS_ASKED else None
            # Their next timing would bring them straight back.
            left = balance.slower_than_timed(chain.plan, trial.before.samples, nodes)
            left -= proposal.plan.node_ids
            self._holds.add(left, trial.before, self._clock.monotonic(), _IN_VAIN_S)

    async def _judge(self, chain: Chain) -> None:
        supervisor, trial, record = self._supervisor, self._trial, self._record
        if not (trial and trial.is_of(record)):
            self._trial = None
            return
        if len(record.samples) < SAMPLES or not (gain := record.times_as_fast_as(trial.before)):
            return
        old = trial.before.plan
        if gain < trial.least_gain:  # Other programs may have become busy meanwhile.
            gain *= trial.slowdown(await self._ratings.time_stages(old.node_ids))
        self._trial = None
        if gain >= trial.least_gain:
            self._holds.forget(trial.changes)
            return
        self._holds.add(trial.changes, trial.before, self._clock.monotonic(), _IN_VAIN_S)
        if plan := await choices.again(supervisor, old, await self._ratings.nodes()):
            reason = f"undoing the last move, which made steps {gain:.1f} times as fast"
            await self._move(chain, Proposal(plan, reason))

    async def _move(self, chain: Chain, proposal: Proposal) -> bool:
        """Unless another change has come first."""
        supervisor, settings, is_begun = self._supervisor, self._supervisor.settings, False

        async def propose() -> Proposal | None:
            nonlocal is_begun
            if supervisor.serving is chain and supervisor.settings is settings:
                # The move may unload weights that could then not be read again.
                await supervisor.executor.cluster.check_weights(supervisor.model, settings.cluster)
                is_begun = not await supervisor.registry.unavailable(proposal.plan.node_ids)
            return proposal if is_begun else None

        await move(supervisor, propose)
        if is_begun:
            supervisor.chosen = supervisor.serving.plan
            self._ratings.follow()
        return is_begun
