"""A worker's calls and the engine's `Channel`, over the toy model.

A fake worker keeps its sessions in the real `SessionTable` and `ReorderBuffer`. Where the control
plane breaks a rule that a real worker relies on, it fails an assertion.
"""

import asyncio
import itertools
from functools import partial

from cluster.checkpoint.source import ModelSource
from cluster.errors import PipelineError
from cluster.messages import BatchResult, Sample, Span
from cluster.runtime.transport.calls import AskHeartbeat
from cluster.runtime.transport.messages import (
    CANCELLED,
    FormedLink,
    Heartbeat,
    Progress,
    WorkerInfo,
)
from cluster.runtime.transport.ordering import ReorderBuffer
from cluster.runtime.transport.peer import LinkError, Peer, WorkerError, decode_call, encode_call
from cluster.runtime.worker.session_table import SessionTable
from tests.sim.network import Connection, Gate
from tests.sim.toy_model import empty_memory

DRAFT = "draft"
DRAFT_SOURCE = ModelSource(DRAFT, None)
_LOAD_MODEL_S, _TIMING_S, _PIECE_S = 1.2, 1.6, 0.2


def check_that_it_can_travel(call):
    if not isinstance(call, AskHeartbeat):
        decode_call(*encode_call(call))


@Peer.register
class FakeProcess:
    def __init__(self, world, machine, reservation, pid):
        self.world, self.machine, self.reservation, self.pid = world, machine, reservation, pid
        self.sessions = SessionTable()
        self.gate, self.is_alive = Gate(), True  # The gate is closed while it is frozen.
        self.busy_until, self.kv_moved = 0.0, 0
        self.hangs, self.hung_at = False, None  # If it hangs, its next step never returns.
        self._network, self._unanswered, self._heartbeats = world.network, {}, []

    def die(self, why="its process died"):
        if self.is_alive:
            self.is_alive, self._why_dead = False, why
            for _, session in self.sessions.items():
                session.halt()
            for answer in list(self._unanswered):
                self._reply(answer, WorkerError(why))
            self.world.links_changed()

    def run(self, work, *args):
        """Now, or when it thaws, or never."""
        self.gate.run(lambda: self.is_alive and work(*args))

    def after(self, seconds, work, *args):
        self._network.loop.call_later(seconds, self.run, work, *args)

    def reaches(self, other):
        is_running = other.is_alive and other.gate.is_open
        return is_running and self._network.reaches(self.machine, other.machine)

    def on_problem(self):
        for answer in self._heartbeats[:]:
            self._answer_heartbeat(answer)

    async def call(self, call):
        check_that_it_can_travel(call)
        self.world.on_call(call.handler.removeprefix("on_"))
        return await getattr(self, call.handler)(call)

    def tell(self, call):
        check_that_it_can_travel(call)
        handler, may_repeat = getattr(self, call.handler), call.is_idempotent
        self._network.send(None, self.machine, self.run, handler, call, may_repeat=may_repeat)

    async def on_prepare(self, call):
        return await self._call(
            lambda: self.machine.check_code() or WorkerInfo(self.pid, "eth0"), 1.5
        )

    async def on_ask_heartbeat(self, call):
        def hold():
            self._heartbeats.append(answer)
            self.after(call.wait_s, self._answer_heartbeat, answer)

        return await (answer := self._request(hold))

    def kill(self):
        self._network.send(None, self.machine, self.die)

    def _request(self, on_arrival):
        self._unanswered[answer := self._network.loop.create_future()] = None
        if self.is_alive:
            self._network.send(None, self.machine, self.run, on_arrival)
        else:
            self._reply(answer, WorkerError(self._why_dead))
        return answer

    async def _call(self, work, seconds=0.0):
        def finish():
            try:
                self._reply(answer, work())
            except PipelineError as error:
                self._reply(answer, WorkerError(str(error)))

        return await (answer := self._request(lambda: self.after(seconds, finish)))

    def _reply(self, answer, outcome):
        def deliver():
            self._unanswered.pop(answer, None)
            if not answer.done():
                is_error = isinstance(outcome, Exception)
                (answer.set_exception if is_error else answer.set_result)(outcome)

        # Once Ray has declared a node dead, it is Ray's head that answers for the node's actors.
        self._network.send(None if self.machine.is_declared_dead else self.machine, None, deliver)

    def fail_unanswered(self):
        for answer in list(self._unanswered):
            self._reply(answer, WorkerError("its node died"))

    def _answer_heartbeat(self, answer):
        if answer in self._heartbeats:
            self._heartbeats.remove(answer)
            problems = {epoch: s.problem for epoch, s in self.sessions.items() if s.problem}
            stalled_s = self.world.clock.monotonic() - self.hung_at if self.hung_at else 0
            self._reply(answer, Heartbeat(Progress(), problems, 0, self.kv_moved, stalled_s))


class FakeWorker(FakeProcess):
    async def on_open_session(self, call):
        spec, keep, beside = call.spec, call.keep, call.beside

        def make(others):
            same_rank = (s for s in others if s.spec.rank == spec.rank)
            usable = (s.layers if s.is_loaded else s.layers & s.reused for s in same_rank)
            return FakeSession(self, spec, set().union(*usable))

        def open_it():
            self._end(self.sessions.open(spec.epoch, keep, make))
            if not beside and (kept := self.sessions.get(keep)):
                kept.halt()
                kept.is_loaded, kept.reused = False, set()

        await self._call(open_it)

    async def on_meet(self, call):
        return await self._call(lambda: self.sessions[call.epoch] and ("store", 1))

    async def on_load(self, call):
        session = self.sessions.get(call.epoch)
        share = len(session.layers - session.reused) / self.world.model.layers if session else 0
        await self._call(lambda: self.sessions[call.epoch].load(), share * _LOAD_MODEL_S)

    async def open_link(self, epoch):
        return await self._call(lambda: self.sessions[epoch])

    async def on_connect(self, call):
        """Each receiver must answer, within the timeout."""
        receivers = [hop.receiver for hop in call.hops] + call.followers

        def connect(waited_s):
            try:
                session = self.sessions[call.epoch]
                if all(map(self.reaches, receivers)):
                    return self._reply(answer, session.connect(call.hops, call.followers))
                if waited_s >= self.world.timeout_s or not all(r.is_alive for r in receivers):
                    raise PipelineError("it cannot reach the next stage")
                return self.after(_PIECE_S, connect, waited_s + _PIECE_S)
            except PipelineError as error:
                return self._reply(answer, WorkerError(str(error)))

        return await (answer := self._request(partial(connect, 0)))

    async def on_warm_up(self, call):
        await self._call(lambda: self.sessions[call.epoch], 0.1)

    async def on_profile_blocks(self, call):
        return await self._call(lambda: self.sessions[call.epoch].profile(), 0.1)

    async def on_allocate(self, call):
        def allocate():
            self.sessions[call.epoch].allocate(call.blocks, self.sessions.get(call.old_epoch))

        await self._call(allocate)

    async def on_offload_kv(self, call):
        await self._call(lambda: self.sessions[call.epoch].offload_kv(call.manifest))

    async def on_import_kv(self, call):
        """It waits for a giver that is silent, until its timeout or until its chain is halted."""
        epoch, manifest, sources = call.epoch, call.manifest, call.sources
        givers = {peer: None for layer in sources for peer, _ in layer if peer is not self}

        def take(pieces, waited_s):
            try:
                session = self.sessions[epoch]
                needed = [peer for peer in givers if session.needs(peer, sources)]
                if session.is_halted or not all(peer.is_alive for peer in needed):
                    raise PipelineError("the KV stopped arriving")
                if not all(map(self.reaches, needed)):
                    if waited_s >= self.world.timeout_s:
                        raise PipelineError("it did not answer in time")
                    return self.after(_PIECE_S, take, pieces, waited_s + _PIECE_S)
                for process in self, *needed:
                    process.kv_moved += bool(needed)
                if pieces > 1:
                    return self.after(_PIECE_S, take, pieces - 1, 0)
                return self._reply(answer, session.import_kv(manifest, sources))
            except PipelineError as error:
                return self._reply(answer, WorkerError(str(error)))

        await (answer := self._request(lambda: self.after(_PIECE_S, take, self.world.kv_pieces, 0)))

    async def on_time_kernels(self, call):
        def timed():
            share = self.reservation.device.share * bool(self.sessions[call.epoch])
            return self.machine.timed().scaled(share)

        now = self.world.clock.monotonic()
        self.busy_until = max(self.busy_until, now) + _TIMING_S
        self.world.counts["timings of stages"] += 1
        return await self._call(timed, self.busy_until - now)

    async def on_free_memory(self, call):
        machine = self.machine
        return await self._call(lambda: machine.node.memory_bytes - machine.taken)

    def read_kv(self, epoch, layer, blocks, hashes):
        return self.sessions[epoch].read(layer, blocks)

    def on_halt(self, call):
        if session := self.sessions.get(call.epoch):
            session.halt()

    def on_end_sessions(self, call):
        self._end(self.sessions.end(call.newest, call.keep))

    def relay(self, sender, epoch, action):
        """A Ray call to a session, with no answer."""

        def deliver():
            if session := self.sessions.get(epoch):
                action(session)

        self._network.send(sender, self.machine, self.run, deliver, may_repeat=True)

    def _end(self, sessions):
        for session in sessions:
            session.halt()


class FakeSession:
    def __init__(self, worker, spec, reused):
        self.worker, self.spec, self.reused = worker, spec, reused
        self.layers = {layer for start, end in spec.ranges.values() for layer in range(start, end)}
        self.is_loaded = self.is_halted = self.is_offloaded = False
        self.problem = self.memory = self.on_result = None
        self.cancelled, self.connections, self.peers = set(), [], []
        self._world, self._machine, self._followers = worker.world, worker.machine, []
        self._inboxes = {position: ReorderBuffer() for position in spec.ranges}
        self._senders = {position: partial(self.receive, position) for position in spec.ranges}

    def load(self):
        if self._machine.loads_fail and self.layers - self.reused:
            raise PipelineError("the weights cannot be read")
        self.is_loaded = True

    def connect(self, hops, followers):
        onward, formed = [hop for hop in hops if hop.position not in self.spec.ranges], []
        for at, kind, receiver, _ in onward:
            far = receiver.sessions[self.spec.epoch]
            self._senders[at] = partial(sender(self, far), partial(far.receive, at))
            link = "socket" if far.takes_tcp else "ray"
            formed.append(FormedLink(at, link if kind == "inline" else kind))
        self._followers, self.peers = followers, [hop.receiver for hop in onward]
        self._world.links_changed()
        return formed

    @property
    def takes_tcp(self):
        return self.spec.link != "ray" and not self._machine.has_firewall

    def profile(self):
        self._check_gpu_is_free()
        self._world.trial_steps[self.spec.epoch, self.spec.stage] += 1
        return self._world.random.choice([4, 100]) if self._world.has_small_pools else 100

    def allocate(self, blocks, old):
        assert self.is_loaded
        ranks = self._world.trial_steps[self.spec.epoch, self.spec.stage]
        assert ranks in (0, self.spec.ranks), "a trial step without all of its stage's ranks"
        self.memory, self._blocks, self._empty = empty_memory(), blocks, set(self.layers)
        self._form = blocks, self.spec.rank, self.spec.ranks
        if old and old.memory and not old.is_offloaded and old._form == self._form:
            self._empty -= old.layers
            for layer in self.layers & old.layers:
                self.memory[layer] = old.memory[layer]
            self._world.counts["pools kept"] += 1
        self._check_gpu_is_free(
            old if old and old.layers == self.layers and not self._empty else None
        )

    def offload_kv(self, manifest):
        assert self.spec.stage_spec.device != "cpu"
        if not self.is_offloaded:
            self.is_offloaded, kept, self.memory = True, self.memory, empty_memory()
            for layer in self.layers:
                blocks = manifest[self._world.model.pool_of(layer)].old
                self.memory[layer] = {block: kept[layer][block][:] for block in blocks}

    def read(self, layer, blocks):
        if self.is_offloaded and not self.memory[layer].keys() >= set(blocks):
            raise PipelineError("it did not offload that block")
        return [self.memory[layer][block][:] for block in blocks]

    def needs(self, giver, sources):
        return any(peer is giver for layer in self._empty for peer, _ in sources[layer])

    def import_kv(self, manifest, sources):
        for layer in sorted(self._empty):
            old, new, hashes = manifest[self._world.model.pool_of(layer)]
            # Only rank 0 computes here. The others must answer all the same.
            found = [peer.read_kv(key, layer, old, hashes) for peer, key in sources[layer]]
            self.memory[layer].update(zip(new, found[0], strict=True))

    def halt(self):
        self.is_halted = True
        for connection in self.connections:
            connection.cut()

    def report(self, problem):
        if not (self.problem or self.is_halted):
            self.problem = problem
            self.worker.on_problem()

    def on_link_cut(self):
        self.worker.run(self.report, "one of its links is cut")

    def check_peers(self):
        if not all(map(self.worker.reaches, self.peers)):
            self.report("it cannot reach the next stage")

    def receive(self, position, message):
        for ready in self._inboxes[position].admit(message[0], message):
            worker, (start, end) = self.worker, self.spec.ranges[position]
            seconds = self._machine.step_s(self._world.model.layer_s * (end - start))
            seconds /= 20 if self.spec.stage_spec.source == DRAFT_SOURCE else 1
            now = self._world.clock.monotonic()
            worker.busy_until = max(worker.busy_until, now) + seconds
            worker.after(worker.busy_until - now, self._step, position, ready, seconds)

    def _step(self, position, message, seconds):
        if self.is_halted or not all(follower.is_alive for follower in self._followers):
            return
        if self.worker.hangs:
            self.worker.hung_at = self.worker.hung_at or self._world.clock.monotonic()
            return
        if frozen := [follower for follower in self._followers if not follower.gate.is_open]:
            self.worker.gate.close()  # It is stuck in an all-reduce.
            frozen[0].gate.run(self.worker.gate.open)
            self.worker.run(self._step, position, message, seconds)
            return
        number, batch, hidden, spans, error = message
        assert not self.is_offloaded, "a step on a GPU whose KV pool was freed"
        is_trial = not batch.id  # It uses each pool's spare id.
        assert all(max(chunk.blocks) < self._blocks + is_trial for chunk in batch.chunks)
        most = self.spec.pools.window_blocks(self._blocks) + is_trial
        assert all(block < most for chunk in batch.chunks for block in chunk.window_blocks or ())
        tokens = sum(len(chunk.token_ids) for chunk in batch.chunks)
        if batch.id in self.cancelled:
            error = CANCELLED
        elif self._machine.is_short_of_memory and tokens > 3:
            error = error or "out of memory"
        model, layers = self._world.model, range(*self.spec.ranges[position])
        if not error:
            inputs = zip(batch.chunks, hidden or [c.token_ids for c in batch.chunks], strict=True)
            hidden = [model.forward(self.memory, layers, *pair) for pair in inputs]
        end_s = self._world.clock.time()
        spans = [*spans, Span(end_s - seconds, end_s)]
        if position + 1 < self.spec.range_count:
            self._senders[position + 1]((number, batch, hidden, spans, error))
        else:
            samples = [] if error else self._samples(batch, hidden)
            self.on_result(BatchResult(batch.id, samples, error, spans))

    def _samples(self, batch, hidden):
        rows = zip(batch.chunks, hidden, strict=True)
        tokens = [self._world.model.sample(row, c.sampling.seed) for c, row in rows if c.sampling]
        if self.spec.stage_spec.source == DRAFT_SOURCE:  # It is wrong about a quarter of the time.
            tokens = [token + (token % 4 == 0) for token in tokens]
        return [Sample(token, -0.1) for token in tokens]

    def _check_gpu_is_free(self, kept=None):
        others = [s for _, s in self.worker.sessions.items() if s not in (self, kept) and s.memory]
        assert self.spec.stage_spec.device == "cpu" or all(s.is_offloaded for s in others), (
            "two KV pools"
        )


def sender(near, far):
    """Gives a function that takes a message to the session `far`, where it is handled."""
    if far.takes_tcp:
        made = connection(near, far, far.worker.run)
        return lambda handle, message: made.send(partial(handle, message))
    machine, epoch = near.worker and near.worker.machine, far.spec.epoch
    return lambda handle, message: far.worker.relay(machine, epoch, lambda _: handle(message))


def connection(sender, receiver, on_message):
    """Each end is a session or the engine's channel."""
    ends = sender, receiver
    network = next(end.worker.world.network for end in ends if end.worker)
    machines = (end.worker and end.worker.machine for end in ends)
    made = Connection(network, *machines, on_message, *(end.on_link_cut for end in ends))
    for end in ends:
        end.connections.append(made)
        if end.is_halted:
            made.cut()
    return made


class FakeChannel:
    worker = None

    def __init__(self):
        self._numbers, self._results = itertools.count(), asyncio.Queue()
        self.connections, self.is_halted, self._senders = [], False, {}

    async def connect(self, worker, spec):
        session = await worker.open_link(spec.epoch)
        self._senders[session] = sender(self, session)
        if 0 in spec.ranges:
            self._first = session
        if spec.range_count - 1 in spec.ranges and session.takes_tcp:
            session.on_result = connection(session, self, self._results.put_nowait).send
        elif spec.range_count - 1 in spec.ranges:
            # Ray's long poll, which is in order and is not cut by itself.
            network, put = worker.world.network, self._results.put_nowait
            session.on_result = Connection(network, worker.machine, None, put).send

    def send(self, batch):
        message = next(self._numbers), batch, None, [], None
        self._senders[self._first](partial(self._first.receive, 0), message)

    def cancel(self, batch_ids):
        for session, send in self._senders.items():
            send(session.cancelled.update, batch_ids)

    async def results(self):
        results = [await self._results.get()]
        results += (self._results.get_nowait() for _ in range(self._results.qsize()))
        if None in results:
            raise LinkError("its link to the engine is cut")
        return results

    def on_link_cut(self):
        self._results.put_nowait(None)

    def close(self):
        self.is_halted = True
        for made in self.connections:
            made.cut()
