"""A drafter from outside the package, which needs only its line in the registry."""

from cluster.engine.speculation.drafter import Drafter, DraftToken
from cluster.engine.speculation.registry import DRAFTERS
from cluster.runtime.draft_info import inspect_draft
from tests.sim.clients import Clients
from tests.sim.test_scenarios import in_virtual_time, started
from tests.sim.toy_model import ToyModel


class Seer(Drafter):
    """It knows the answer, but errs at every fifth position."""

    def propose(self, request, draft_tokens):
        tokens = [*request.tokens, *draft_tokens]
        while True:
            [token] = ToyModel(1000, False).answer(tokens, 1, request.sampling.seed)
            tokens.append(token if len(tokens) % 5 else 0)
            yield DraftToken(tokens[-1], 0.8)

    def forget(self, request):
        pass


@in_virtual_time
async def test_a_registered_drafter_speeds_streams_and_changes_no_token(monkeypatch):
    monkeypatch.setitem(DRAFTERS, "seer", Seer)
    world, pipeline = await started(draft="seer", stages=2)
    assert inspect_draft("toy", world.model.description, pipeline.settings, None) is None
    clients = Clients(world, pipeline)
    for _ in range(3):
        assert await clients.ask()
    state = pipeline.describe()
    assert state["draft"]["drafted_tokens"] > state["draft"]["accepted_tokens"] > 0
    assert state["draft"]["accepted_tokens"] > clients.counts["tokens"] / 2
