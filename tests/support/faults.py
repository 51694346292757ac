"""Keep streams open while something goes wrong, and compare them with an undisturbed run."""

import contextlib
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import ray

from tests.support.live import events, wait_until

# Two are greedy and two are sampled. Their lengths differ, so they never all end at once.
REQUESTS = [
    {"prompt": [7 + i] * (3 + 9 * i), "max_tokens": 40 + 7 * i, "temperature": i % 2, "seed": i}
    | {"ignore_eos": True}
    for i in range(4)
]


class Traffic:
    """`ask` answers one request with its tokens, and `describe` gives `/v1/pipeline`."""

    def __init__(self, ask, describe, requests=REQUESTS):
        self._ask, self.describe, self._requests = ask, describe, requests
        with ThreadPoolExecutor(len(requests)) as pool:
            self._undisturbed = list(pool.map(ask, requests))
        assert list(map(len, self._undisturbed)) == [request["max_tokens"] for request in requests]

    @classmethod
    def through(cls, llm, requests=REQUESTS):
        def ask(request):
            options = dict(request)
            return llm.generate(options.pop("prompt"), **options)[0].token_ids

        return cls(ask, llm.describe, requests)

    @classmethod
    def over(cls, send):
        """`send` takes a path and perhaps a body, and gives the response."""

        def ask(request):
            body = request | {"stream": True, "return_token_ids": True}
            chunks = events(send("/v1/completions", body))
            assert "error" not in chunks[-1], chunks[-1]
            return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

        return cls(ask, lambda: send("/v1/pipeline").json())

    @contextlib.contextmanager
    def expecting(self, kind):
        """Streams flow until an event of this `kind`. Then the list has the events since."""
        stop, before, news = threading.Event(), self.describe(), []
        since = max((event["time"] for event in before["events"]), default=0)

        def flow(request, undisturbed):
            while not stop.is_set():
                assert self._ask(request) == undisturbed

        def has_come():
            news[:] = [event for event in self.describe()["events"] if event["time"] > since]
            return any(event["kind"] == kind for event in news) or any(f.done() for f in flows)

        with ThreadPoolExecutor(len(self._requests)) as pool:
            flows = [
                pool.submit(flow, *p) for p in zip(self._requests, self._undisturbed, strict=True)
            ]
            try:
                wait_until(lambda: self.describe()["steps"] > before["steps"] + 12)
                yield news
                wait_until(has_come, 200)
            finally:
                stop.set()
        for done in flows:
            done.result()
        wait_until(lambda: self.describe()["kv_used_tokens"] == 0)

    def pids(self):
        stages = {entry["stage"]: entry["pids"] for entry in self.describe()["stages"]}
        return [pid for stage in sorted(stages) for pid in stages[stage]]

    def survives(self, victim, number=signal.SIGKILL):
        """Signal one rank mid-stream. It alone is replaced. Gives what the journal said of it."""
        before = self.pids()
        with self.expecting("recovered") as news:
            os.kill(before[victim], number)
        assert [event["kind"] for event in news] == ["lost", "recovered"], news
        assert re.search("with [1-9] open requests", news[1]["detail"])
        changed = [old != new for old, new in zip(before, self.pids(), strict=True)]
        assert changed == [index == victim for index in range(len(before))]
        return news[0]["detail"]

    def survives_move(self, move):
        """KV must be handed over, and not replayed."""
        with self.expecting("moved") as news:
            move()
        assert [event["kind"] for event in news] == ["moving", "moved"], news
        assert re.search("hand over [1-9][0-9]* blocks", news[1]["detail"]), news
        return [(s["stage"], s["start_layer"], s["end_layer"]) for s in self.describe()["stages"]]


@contextlib.contextmanager
def altered(llm, ranks, forward):
    """In these actors, `forward(real, chunks)` stands in for that of every stage they hold."""

    def install(_):
        from cluster.model.stage import Stage

        real = Stage.unaltered = Stage.forward
        Stage.forward = lambda *args: forward(lambda: real(*args), args[2])

    def remove(_):
        from cluster.model.stage import Stage

        Stage.forward = Stage.unaltered

    actors = [llm._local.pipeline.chain.members[rank].worker.actor for rank in ranks]
    ray.get([actor.__ray_call__.remote(install) for actor in actors])
    yield
    ray.get([actor.__ray_call__.remote(remove) for actor in actors])
    wait_until(lambda: llm.describe()["kv_used_tokens"] == 0)


def repartition(llm, **split):
    llm._local.run(llm._local.pipeline.repartition(split))
