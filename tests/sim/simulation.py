"""One seed's run: choose a cluster, inject faults under load, stop them, and check what is left."""

import asyncio
import contextlib
import gc
import logging
import random
from collections import Counter

from cluster.config import load_settings
from cluster.errors import CapacityError
from cluster.kv_messages import Pool, Receipt
from cluster.plan.choosing.planner import plan_pipeline
from cluster.runtime.draft_info import DraftInfo
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from tests.sim.clients import Clients
from tests.sim.fake_worker import DRAFT, DRAFT_SOURCE
from tests.sim.faults import Faults
from tests.sim.site.simulation import Site
from tests.sim.toy_model import CONTEXT, SOURCE, ToyModel
from tests.sim.virtual_time import VirtualTimeLoop
from tests.sim.world import World

FAULTS_PER_SEED = 40
_SETTLE_S = 300  # Of virtual time. It is far more than the longest back-off, and a start.
_CALLS = (
    "prepare", "open_session", "load", "connect", "warm_up", "allocate", "offload_kv",
    "import_kv", "time_kernels",
)  # fmt: skip


class SimulationError(AssertionError):
    pass


def simulate(seed, is_site=False):
    """Returns counts of what happened. The same seed always does the same.

    A site has daemons and fronts too, and its head may fail. Otherwise it is one engine.
    """

    def run():
        return Site(seed).run(FAULTS_PER_SEED) if is_site else Simulation(seed).run()

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        try:
            return runner.run(strictly(run))
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            replay = f"python -m benchmarks.simulate --seed {seed}" + " --kinds site" * is_site
            raise SimulationError(f"seed {seed}: {cause!r}. Replay it with `{replay}`") from error


async def strictly(make_work):
    """An exception in any callback or forgotten task fails the run, and is not just logged."""
    errors, work = [], asyncio.create_task(make_work())

    def on_error(_, context):
        errors.append(context.get("exception") or AssertionError(context["message"]))
        work.cancel()

    asyncio.get_running_loop().set_exception_handler(on_error)
    await asyncio.wait([work])
    gc.collect(0)
    if errors:
        raise errors[0]
    return work.result()


class Simulation:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self._gpu_share = draw.choice([0, 0, 0.5, 1])
        draft = draw.choice([None, None, None, "ngram", DRAFT])
        is_recurrent = draft != DRAFT and draw.random() < 0.25  # The draft is this model too.
        model = ToyModel(5 if draft == "ngram" else 1000, is_recurrent, draw.random() < 0.3)
        self.settings = load_settings(
            "toy",
            stages=draw.choice([None, 2, 2, 3]),
            link=draw.choice(["auto", "auto", "ray", "collective"]),
            draft=draft,
            spares=draw.randint(0, 1),
            max_num_seqs=draw.choice([2, 8]),
            max_num_batched_tokens=draw.choice([16, 64]),
            kv_cache_tokens=draw.choice([None, CONTEXT, 3 * CONTEXT]),
            prefix_cache_tokens=draw.choice([None, None, None, 0]),
            kv_mirror=draw.choice(["auto", "auto", "on", "off"]),
            stage_timeout=3,
            node_wait=5,
            recovery_wait=draw.choice([15, 120]),
            rebalance=draw.choice(["auto", "never"]),
            rebalance_after=10,
        ).pipeline
        self.world = World(draw, model, self.settings.cluster.stage_timeout)
        self.world.has_small_pools = not self.settings.cache.kv_cache_tokens
        draft_info = (
            DraftInfo(DRAFT_SOURCE, model.description, None, CONTEXT) if draft == DRAFT else None
        )
        info = ModelInfo(SOURCE, model.description, None, draft_info)
        self._add_machines()
        self.pipeline, self.counts = Pipeline(info, self.settings, self.world), Counter()

    async def run(self):
        world, pipeline = self.world, self.pipeline
        for machine in world.powered:  # What is timed at the start is soon out of date.
            machine.slowdown = self.random.choice([1, 1, 4])
        await pipeline.start()
        for machine in world.powered:
            machine.slowdown = 1
        clients, faults = Clients(world, pipeline), Faults(world, pipeline, self._new_machine)
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch(clients))
            streams = [group.create_task(clients.run()) for _ in range(self.random.randint(1, 5))]
            for _ in range(FAULTS_PER_SEED):
                if self.random.random() < 0.1:  # The next recovery would hide a stall.
                    async with self._without_new_faults():
                        await clients.ask()
                await self._next_moment()
                self._check_blocks()
                self.counts[f"faults during {self._activity()}"] += 1
                self.counts[faults.inject()] += 1
                self.counts["faults"] += 1
            clients.is_stopping = True
            async with self._without_new_faults():
                await faults.stop()
                await asyncio.wait(streams)
                await self._until_quiet()
                assert await clients.ask(), "a request fails after the faults have stopped"
                await self._until_quiet()
            watching.cancel()
        self._check_nothing_leaked()
        await self._check_close()
        return self.counts + world.counts + clients.counts + self._outcomes()

    @contextlib.asynccontextmanager
    async def _without_new_faults(self):
        try:
            async with asyncio.timeout(_SETTLE_S):
                yield
        except TimeoutError:
            state = f"{self.pipeline.state}: {self.pipeline.detail}"
            raise AssertionError(f"it does not serve after the faults stop ({state})") from None

    def _new_machine(self):
        draw = self.random
        return {
            "memory_gb": draw.choice([2.5, 3.7, 5, 8]),  # The model takes 3 GB.
            "speed": draw.choice([1, 1, 2]),
            "gpus": draw.randint(1, 2) if draw.random() < self._gpu_share else 0,
            "has_firewall": draw.random() < 0.15,
            "noise": draw.choice([0, 0.3]),
            "fixed_s": draw.choice([0, 0.02]),
        }

    def _add_machines(self):
        while True:
            self.world.add(**self._new_machine())
            nodes = [machine.node for machine in self.world.powered]
            try:
                plan_pipeline(self.world.model.description, nodes, self.settings)
            except CapacityError:
                continue
            if len(nodes) > 1:
                return

    async def _next_moment(self):
        """After a pause, or just as a recovery or a move makes a certain call."""
        draw = self.random
        if draw.random() < 0.6:
            await asyncio.sleep(draw.expovariate(1 / 2.5))
            return
        wanted, made = draw.sample(_CALLS, 2), asyncio.get_running_loop().create_future()
        self.world.on_call = lambda name: name in wanted and not made.done() and made.set_result(1)
        await asyncio.wait([made], timeout=3)
        await asyncio.sleep(draw.uniform(0, 0.01))

    def _activity(self):
        if self.pipeline.state == "recovering":
            return "a recovery"
        return "a move" if self.pipeline._supervisor.changing.locked() else "steady serving"

    async def _watch(self, clients):
        status = self.pipeline._status
        while True:
            await status.changed()
            assert status.state != "failed", status.detail
            if status.state == "ready":
                # The next fault would hide this.
                assert not self.pipeline._engine_loop._is_paused, "it is ready, but does not serve"
                clients.down_since = None
            elif clients.down_since is None:
                clients.down_since = self.world.clock.monotonic()

    async def _until_quiet(self):
        """Until it has served for so long that every late message and timeout has come."""
        while True:
            chain = self.pipeline.chain
            await asyncio.sleep(self.world.timeout_s + 4)
            if self._activity() == "steady serving" and chain is self.pipeline.chain:
                return

    def _check_blocks(self):
        """Every block in use belongs to a running request, or to a batch in flight."""
        scheduler = self.pipeline.scheduler
        held = [request.allocation for request in scheduler.running]
        held += [chunk.allocation for batch in scheduler._in_flight.values() for chunk in batch]
        for pool, name, ids in (
            (scheduler.kv.main, "KV block", [a.blocks for a in held]),
            (scheduler.kv.window, "window block", [a.window for a in held]),
            (scheduler.kv.states, "slot", [a.states.values() for a in held]),
        ):
            assert pool.total - pool.free == len(set().union(*ids)), f"a {name} has leaked"

    def _check_nothing_leaked(self):
        self._check_blocks()
        state, chain = self.pipeline.describe(), self.pipeline.chain
        assert not (state["kv_used_tokens"] or self.pipeline.scheduler.in_flight)
        expected = {pid: [chain.epoch] for stage in state["stages"] for pid in stage["pids"]}
        spares = len(chain.plan.spare_nodes) * self.settings.cluster.spares
        assert len(state["spares"]) == spares, "the number of spares is wrong"
        expected |= {spare["pid"]: [] for spare in state["spares"]}
        expected |= {mirror["pid"]: [] for mirror in state["kv_mirror"]["processes"]}
        draft = self.pipeline._draft and self.pipeline._draft._worker.client
        found = {
            worker.pid: [epoch for epoch, _ in worker.sessions.items()]
            for worker in self.world.workers
            if worker.machine.has_power and worker is not draft
        }
        assert found == expected, f"a worker or a session has leaked: {found}, not {expected}"
        reserved = {machine.node.id for machine in self.world.powered if machine.reservations}
        assert reserved == chain.plan.node_ids, "a reservation has leaked"
        self._check_mirrors()

    def _check_mirrors(self):
        """At rest, each rank's mirror has just what the prefix cache has."""
        plan, pools = self.pipeline.chain.plan, self.pipeline.scheduler.kv.pools
        cached = {(pool, one) for pool in Pool for one in pools[pool].prefixes.entries}
        receipts = {s.receipt.shard: s.receipt for s in self.pipeline.scheduler.kv.copies.shards}
        found = [
            set(mirror.table.accept(receipts.get(number, Receipt(number))).store.blocks)
            for mirror in self.world.mirrors
            if mirror.machine.has_power
            for number in mirror.table.shards
        ]
        assert all(shard <= cached for shard in found), "a mirror's block has leaked"
        ranks = len(plan.places) * (not plan.why_no_mirror)
        assert len(found) <= ranks, "a mirror's shard has leaked"
        assert not cached or found == [cached] * ranks, "a mirror was not rebuilt"

    async def _check_close(self):
        self.pipeline.close()
        await asyncio.sleep(1)
        assert not [worker for worker in self.world.workers if worker.machine.has_power]
        assert not [machine for machine in self.world.powered if machine.reservations]
        assert len(tasks := asyncio.all_tasks()) == 2, f"a task outlives the pipeline: {tasks}"

    def _outcomes(self):
        scheduler, events = self.pipeline.scheduler, self.pipeline._status.counts
        return Counter(
            {
                "recoveries": events["recovered"],
                "moves": events["moved"],
                "degraded splits": events["degraded"],
                "failed moves": events["move_failed"],
                "preemptions": scheduler.preemptions,
                "prefix cache hits": scheduler.prefix_hits,
                "draft tokens accepted": getattr(scheduler.speculator, "accepted", 0),
                "virtual seconds": round(self.world.clock.monotonic()),
            }
        )


def log_in_virtual_time():
    """Print the faults and the pipeline's own log, to follow a replay."""

    def stamp(record):
        record.virtual_s = asyncio.get_running_loop().time()
        return True

    (handler := logging.StreamHandler()).addFilter(stamp)
    handler.setFormatter(logging.Formatter("%(virtual_s)8.3f %(message)s"))
    logging.getLogger("stagecoach").addHandler(handler)
    logging.getLogger("stagecoach").setLevel(logging.INFO)
