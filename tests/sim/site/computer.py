"""A member: the real `Node`, `Desk` and choice of duties, a real front's `Engines`, and a disk."""

import asyncio
import contextlib
import logging
from collections import Counter

from cluster.engine_client import Steering, Submission
from cluster.errors import ConfigError, GenerationError, PipelineError
from cluster.messages import Sampling
from cluster.runtime.membership import view
from cluster.runtime.membership.desk import Desk
from cluster.runtime.membership.duties import Duties
from cluster.runtime.membership.node import Node
from cluster.runtime.membership.roster import Member
from serving.engines.client import Engines, Whereabouts
from tests.sim.site.rays import LISTING, ROUTE, Ray
from tests.sim.site.wires import Listener, spawn
from tests.sim.virtual_time import VirtualClock

logger = logging.getLogger("stagecoach.sim")

_DAEMON_PORT = 1
_DAEMON_PATIENCE_S, _FRONT_PATIENCE_S = 2.5, 20
_JOIN_S, _RAYLET_PATIENCE_S = 10, 60


class Computer:
    def __init__(self, site, name, traits):
        self.site, self.name, self.host, self.traits = site, name, f"{name}.0", traits
        self.disk, self.daemon, self.has_power = None, None, True
        self.is_out = False  # It has heard of its removal, and forgotten the cluster.
        self.rays_fail, self.is_disk_full = 0, False

    def __repr__(self):
        return self.name

    @property
    def member(self):
        return Member(self.name, "", self.name, self.host, _DAEMON_PORT, {})

    def boot(self):
        if not (self.daemon or self.is_out):
            self.has_power, self.daemon = True, Daemon(self)
            self.site.rewired()

    def stop(self, has_power):
        """With power, the others' connections to it are reset."""
        daemon, self.daemon, self.has_power = self.daemon, None, has_power or self.is_out
        self.site.rewired()
        if daemon:
            daemon.close()


class Daemon:
    """It is its node's `World` too."""

    def __init__(self, computer):
        self._computer, self._site, self.clock = computer, computer.site, VirtualClock()
        self._lines, self.new_secrets = {}, self._site.new_secrets
        self.node = node = Node(computer.name, computer.disk, self)
        node.update(node.roster.with_changed(node.me, absence="", host=computer.host))
        self.desk = Desk(node, {}, lambda: computer.daemon is self and computer.stop(True))
        self.duties, self.front = _Duties(computer, node), Front(computer, self.desk)
        self._listener = Listener(self._site.wires, computer, _DAEMON_PORT, self._attend)
        self._tasks = list(map(spawn, (self._run(), self.duties.keep_ray(), self.front.follow())))

    def close(self):
        self._listener.close()
        self.front.close()
        for task in self._tasks:
            task.cancel()
        for line in self._lines.values():
            line.close()

    async def ask(self, member, call):
        if not (line := self._lines.pop(member.id, None)):
            callee, connect = self._site.at(member.host), self._site.wires.connect
            line = await connect(self._computer, callee, member.port, _DAEMON_PATIENCE_S)
        try:
            line.send(call)
            news = await line.receive()
        except BaseException:
            line.close()
            raise
        self._lines[member.id] = line
        return news

    def store(self, roster):
        if self._computer.is_disk_full:
            raise ConfigError("no space is left")
        old, self._computer.disk = self._computer.disk, roster
        assert old.removals.keys() <= roster.removals.keys(), "a removal is lost"
        assert not old.stopped.keys() & roster.listings.keys(), "a stopped server is back"

    def free_port(self):
        self._site.counts["terms"] += 1
        return next(self._site.wires.ports)

    async def _run(self):
        await self.node.run()
        logger.info("%s has heard of its removal", self._computer)
        assert not self._site.truth().is_member(self.node.me), "a member leaves unremoved"
        self._computer.is_out = True
        self._computer.stop(has_power=True)

    async def _attend(self, end):
        with contextlib.suppress(PipelineError):
            # TLS refuses a certificate of which the roster does not know.
            while end.far.computer.name in self.node.roster.members:
                end.send(await self.node.answer(await end.receive()))


class _Duties(Duties):
    def __init__(self, computer, node):
        self._computer, self._site, self._node = computer, computer.site, node
        self.crash = asyncio.Event()  # Of its Ray.

    async def _live(self, term):
        computer, site = self._computer, self._site
        await asyncio.sleep(site.random.uniform(1, 4))
        if computer.rays_fail:
            return "Ray did not start"
        if is_head := term.head == computer.name:
            site.rays[term] = Ray(site, computer)
        for _ in range(_JOIN_S):
            if ray := self._reached(term):
                break
            await asyncio.sleep(1)
        else:
            return "the head's Ray does not answer"
        ray.join(computer)
        runner = spawn(ray.serve(self._node)) if is_head else None
        try:
            self._started(term)
            await self._until_it_ends(term)
        finally:
            if runner:
                runner.cancel()
                del site.rays[term]
                if ray.engine:
                    ray.engine.die()
            ray.leave(computer)
        return ""

    def _reached(self, term):
        ray = self._site.rays.get(term)
        return ray if ray and self._site.wires.reaches(self._computer, ray.head) else None

    async def _until_it_ends(self, term):
        self.crash.clear()
        alone_s = 0
        while alone_s < _RAYLET_PATIENCE_S and not self.crash.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.crash.wait(), 10)
            alone_s = 0 if self._reached(term) else alone_s + 10


class Front:
    """With a client that checks every token against an undisturbed run."""

    def __init__(self, computer, desk):
        self._computer, self._site, self._desk = computer, computer.site, desk
        self.counts = Counter()
        self.engines = Engines(self._site.settings, ROUTE, self._connect)
        self.engines.follow(Whereabouts(was_served=True))
        self._client = spawn(self._ask_forever())

    def close(self):
        self._client.cancel()
        self.engines.close()
        self._site.counts.update(self.counts)

    async def follow(self):
        revision = -1
        while True:
            seen = await self._desk.on_ask_view(view.AskView(revision, 1000), None)
            revision, note = seen.revision, seen.servers.get(LISTING)
            ports = note.engine_ports if note else {}
            self.engines.follow(Whereabouts(seen.head_host, seen.pin, ports, True))

    async def _connect(self, host, port):
        callee = self._site.at(host)
        return await self._site.wires.connect(self._computer, callee, port, _FRONT_PATIENCE_S)

    async def _ask_forever(self):
        while True:
            try:
                await self._ask()
            except GenerationError as error:
                assert "engines in turn" in str(error) or "crashed on" in str(error), error
                self.counts["streams blamed for crashes"] += 1
            await asyncio.sleep(self._site.random.uniform(0, 1))

    async def _ask(self):
        draw, model = self._site.random, self._site.model
        prompt = draw.choices(range(model.vocab_size), k=draw.randint(1, 40))
        count, seed = draw.randint(1, 16), draw.getrandbits(30)
        expected, tokens, engines = model.answer(prompt, count, seed), [], set()
        plain = frozenset(), Steering(), None, (), None, "", 0
        asked = Submission(seed, prompt, len(prompt) + count, Sampling(seed=seed), *plain)
        async with contextlib.aclosing(self.engines.generate([asked])) as stream:
            while len(tokens) < count:
                for output in await anext(stream):
                    if output.sample.error:
                        raise GenerationError(output.sample.error)
                    tokens.append(output.sample.token_id)
                    assert tokens == expected[: len(tokens)], "a token of a stream has changed"
                    assert bool(output.finish) == (tokens == expected), "it has the wrong length"
                engines.add(self.engines.replicas[0].port)
        self.counts.update({"tokens": count, "streams finished": 1})
        self.counts["streams resumed on another engine"] += len(engines - {0}) > 1
