"""Clients that keep requests open, and check every token against an undisturbed run."""

import asyncio
from collections import Counter

from cluster.engine.request import Request
from cluster.errors import PipelineError
from cluster.messages import Sampling
from tests.sim.toy_model import CONTEXT


class Clients:
    def __init__(self, world, pipeline):
        self._world, self._pipeline, self._random = world, pipeline, world.random
        self.counts, self.is_stopping = Counter(), False
        self._prefixes = [self._tokens(70) for _ in range(2)]  # For the prefix cache to find.
        self.down_since = None  # The simulation keeps this, apart from the pipeline's own.

    async def run(self):
        while not self.is_stopping:
            await self.ask(leaves=self._random.random() < 0.15)
            await asyncio.sleep(self._random.uniform(0, 0.5))

    async def ask(self, leaves=False):
        """One request. Returns whether it was answered in full."""
        random, pipeline = self._random, self._pipeline
        prompt = random.choice(self._prefixes)[: random.randrange(70)]
        prompt += self._tokens(random.randint(1, 10))
        count, seed = random.randint(1, min(24, CONTEXT - len(prompt))), random.getrandbits(30)
        expected = self._world.model.answer(prompt, count, seed)
        request = Request(list(prompt), len(prompt) + count, Sampling(seed=seed))
        arrivals, asked_s = asyncio.Queue(), self._world.clock.monotonic()
        try:
            await pipeline.available()
        except PipelineError as error:
            return self._refused(error, asked_s)
        pipeline.submit(request, arrivals.put_nowait)
        for index, token in enumerate(expected):
            if leaves and random.random() < 0.2:
                pipeline.abort(request)
                self.counts["streams cancelled"] += 1
                return False
            recoveries = pipeline._status.counts["recovered"]
            output = await arrivals.get()
            if isinstance(output, PipelineError):
                return self._refused(output, self.down_since)
            if output.finish == "error":
                return self._blamed(output.sample.error, recoveries)
            assert output.sample.token_id == token, f"token {index} of a stream has changed"
            assert bool(output.finish) == (index == count - 1), "a stream has the wrong length"
            self.counts["tokens"] += 1
        await asyncio.sleep(0)
        assert arrivals.empty(), "a token came after the last"
        self.counts["streams finished"] += 1
        return True

    def _refused(self, error, since_s):
        """Allowed only once the pipeline has been unable to recover for `recovery_wait`."""
        assert self._pipeline.state != "failed", self._pipeline.detail
        waited_s = self._world.clock.monotonic() - since_s
        assert waited_s >= self._pipeline.settings.cluster.recovery_wait - 0.01, error
        self.counts["streams refused after recovery_wait"] += 1
        return False

    def _blamed(self, error, recoveries_before):
        """Allowed only for a request that was in flight for four crashes, with no token between."""
        assert "crashed on this request" in error, error
        assert self._pipeline._status.counts["recovered"] - recoveries_before >= 3, error
        self.counts["streams blamed for four crashes"] += 1
        return False

    def _tokens(self, count):
        return self._random.choices(range(self._world.model.vocab_size), k=count)
