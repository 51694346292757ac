"""Keep streams open while something goes wrong, and compare them with an undisturbed run."""

import contextlib
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import ray

from cluster.runtime.ray_env import compat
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
        stop, before, new_events = threading.Event(), self.describe(), []
        since = max((event["time"] for event in before["events"]), default=0)

        def flow(request, undisturbed):
            while not stop.is_set():
                assert self._ask(request) == undisturbed

        def has_come():
            new_events[:] = [event for event in self.describe()["events"] if event["time"] > since]
            return any(event["kind"] == kind for event in new_events) or any(
                f.done() for f in flows
            )

        with ThreadPoolExecutor(len(self._requests)) as pool:
            flows = [
                pool.submit(flow, *p) for p in zip(self._requests, self._undisturbed, strict=True)
            ]
            try:
                wait_until(lambda: self.describe()["steps"] > before["steps"] + 12)
                yield new_events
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
        """Signal one rank mid-stream. It alone is replaced. Returns the reported cause."""
        before = self.pids()
        process = psutil.Process(before[victim])
        try:
            with self.expecting("recovered") as new_events:
                process.send_signal(number)
        except BaseException:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
            raise
        assert [event["kind"] for event in new_events] == ["lost", "recovered"], new_events
        assert re.search("with [1-9] open requests", new_events[1]["detail"])
        changed = [old != new for old, new in zip(before, self.pids(), strict=True)]
        assert changed == [index == victim for index in range(len(before))]
        return new_events[0]["detail"]

    def survives_move(self, move):
        """KV must be handed over, and not replayed."""
        with self.expecting("moved") as new_events:
            move()
        assert [event["kind"] for event in new_events] == ["moving", "moved"], new_events
        assert re.search("hand over [1-9][0-9]* blocks", new_events[1]["detail"]), new_events
        return [(s["stage"], s["start_layer"], s["end_layer"]) for s in self.describe()["stages"]]


@contextlib.contextmanager
def altered(llm, ranks, forward):
    """In these actors, `forward(real, chunks)` replaces that of every stage they hold."""

    def install(_):
        from cluster.model.stage import Stage

        real = Stage.unaltered = Stage.forward
        Stage.forward = lambda *args: forward(lambda: real(*args), args[2])

    def remove(_):
        from cluster.model.stage import Stage

        Stage.forward = Stage.unaltered

    actors = actors_of(llm, ranks)
    try:
        ray.get([compat.call_in_actor(actor, install) for actor in actors])
        yield
    finally:
        for actor in actors:
            with contextlib.suppress(ray.exceptions.RayActorError):  # Its fault died with it.
                ray.get(compat.call_in_actor(actor, remove))
    wait_until(lambda: llm.describe()["kv_used_tokens"] == 0)


def actors_of(llm, ranks):
    return [llm._local.pipeline.chain.ranks[rank].client.actor for rank in ranks]


def repartition(llm, **split):
    llm._local.run(llm._local.pipeline.repartition(split))
