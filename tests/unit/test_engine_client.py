"""A front and an engine share only plain data, and a stream can go on on another engine."""

import asyncio
import inspect
import typing
from functools import partial

import msgspec
import pytest

from cluster.engine_client import EngineClient
from cluster.errors import PipelineError, RequestError
from serving.core.choice import Piece
from serving.core.generation import Chat
from serving.core.options import Options
from serving.engines.client import Engines, Whereabouts
from serving.engines.messages import Generate
from tests.parity.test_images import PARTS, asking
from tests.sim.clients import Clients
from tests.sim.test_scenarios import in_virtual_time, started
from tests.support import multimodal
from tests.support.inline import InlinePipeline
from tests.support.wires import Site, Sites

SAMPLED = {"temperature": 1.0, "n": 3, "logprobs": 2, "prompt_logprobs": 1, "max_tokens": 30}
STEERED = {
    "repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4, "min_tokens": 20,
    "logit_bias": {100: 2.0}, "min_p": 0.01, "cache_salt": "é", "priority": -(2**63),
}  # fmt: skip
WHY = "the server stopped"
PATTERN = "[a-f]{6}-[é世]{3}-[g-z]{8}"  # Some characters take several tokens.


def carried(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


class Distant:
    """An engine with a compiler of its own, and a front that may use any engine."""

    def __init__(self, model):
        self.pipeline = InlinePipeline(model)
        self.front = self.pipeline.generator()

    @property
    def heard(self):
        return [asked for message in self.site.of_kind(Generate) for asked in message.whole()]


@pytest.fixture
def engines(tiny_model):
    return Distant(tiny_model), Distant(tiny_model)


async def ask(front, engine, prompts, options):
    front.engine = engine
    return await (await front.prepare(prompts, Options.checked(**options))).whole()


def answers(front, engine, prompts, **options):
    return asyncio.run(ask(front, engine, prompts, options))


def cut_off(first, second, tokens, prompts, **options):
    """The first head falls silent after so many `tokens`. With no `second`, the front is closed."""

    async def run():
        sites = Sites()
        for host, engine in zip("ab", filter(None, (first, second)), strict=False):
            engine.site = sites[host, 1] = Site(engine.pipeline)
        if second:  # It has its own copy of the model.
            second.site.port._hello.source = first.pipeline.model.source
        client = Engines(first.pipeline.settings, "/", sites.connect)
        client.follow(where := Whereabouts("a", "", {0: 1}, True))
        moved, closed = partial(client.follow, where._replace(host="b")), partial(client.close, WHY)
        first.site.tokens, first.site.on_silence = tokens, moved if second else closed
        return await ask(first.front, client, prompts, options)

    return asyncio.run(run())


def texts(pieces: list[Piece]):
    return [(p.token_ids, p.token_texts, p.finish_reason, len(p.prompt_samples)) for p in pieces]


@pytest.mark.parametrize("tokens", [1, 28, 75])
@pytest.mark.parametrize("more", [STEERED, STEERED | {"regex": PATTERN, "min_tokens": 0}])
def test_a_stream_that_is_cut_off_goes_on_unchanged_on_another_engine(engines, more, tokens):
    (first, second), prompts = engines, ["Once upon", [7] * 120]
    options = SAMPLED | more | {"seed": 2**64 - 1}
    expected = answers(first.front, first.pipeline, prompts, **options)
    assert len({piece.text for piece in expected}) == 6
    assert texts(cut_off(first, second, tokens, prompts, **options)) == texts(expected)
    assert any(submission.answered for submission in second.heard)
    assert not any(engine.pipeline.scheduler.running or engine.pipeline._open for engine in engines)


def test_a_stream_without_a_seed_keeps_the_one_that_it_was_given(engines):
    first, second = engines
    [piece] = cut_off(first, second, 5, ["Once"], temperature=1.0, max_tokens=20, ignore_eos=True)
    [resumed] = second.heard
    options = {"temperature": 1.0, "max_tokens": 20, "ignore_eos": True}
    [again] = answers(first.front, first.pipeline, ["Once"], seed=resumed.sampling.seed, **options)
    assert resumed.answered and piece.token_ids == again.token_ids


def test_a_stream_with_no_other_engine_ends_with_the_reason(engines):
    first, _ = engines
    with pytest.raises(PipelineError, match=WHY):
        cut_off(first, None, 2, ["Once"], max_tokens=9, ignore_eos=True)


def test_an_engines_refusal_is_the_requests_fault(engines, monkeypatch):
    first, _ = engines
    monkeypatch.setattr("serving.core.grammar.matcher.Matcher.mask", lambda *_: b"")
    monkeypatch.setattr("serving.core.grammar.matcher.Matcher.problem", "a dead end")
    with pytest.raises(RequestError, match="a dead end"):
        cut_off(first, None, 99, ["Once"], regex="a+")


def test_images_go_on_with_their_stream(tmp_path):
    first, second = (Distant(multimodal.save(tmp_path / name, "gemma3")) for name in "ab")
    chats, options = [Chat(asking(*PARTS))], {"max_tokens": 6, "temperature": 0.0}
    expected = answers(first.front, first.pipeline, chats, ignore_eos=True, **options)
    assert texts(cut_off(first, second, 3, chats, ignore_eos=True, **options)) == texts(expected)
    assert second.heard[0].answered and second.heard[0].images


def test_a_long_prompt_is_hashed_before_it_is_scheduled_and_streams_have_turns(
    engines, monkeypatch
):
    first, _ = engines
    monkeypatch.setattr("cluster.runtime.pipeline._HASHED_AT_ONCE", 32)
    first.pipeline.reset(cached=8)
    hashed, turns, sleep = [], [], asyncio.sleep
    submit = first.pipeline.submit
    monkeypatch.setattr(asyncio, "sleep", lambda delay: turns.append(delay) or sleep(delay))
    monkeypatch.setattr(
        first.pipeline,
        "submit",
        lambda one, to: hashed.append(len(one.block_hashes._chain) - 1) or submit(one, to),
    )
    answers(first.front, first.pipeline, [[7] * 140], max_tokens=1)
    assert hashed == [4] and len(turns) == 5


def test_every_argument_and_answer_has_a_type_that_msgspec_can_decode():
    methods = [m for n, m in inspect.getmembers(EngineClient, inspect.isfunction) if n[0] != "_"]
    kinds = [kind for method in methods for kind in typing.get_type_hints(method).values()]
    assert len(methods) > 5
    for kind in kinds:
        is_stream = typing.get_origin(kind) is typing.get_origin(typing.AsyncGenerator)
        described = repr(msgspec.inspect.type_info(typing.get_args(kind)[0] if is_stream else kind))
        assert "CustomType" not in described.replace("CustomType(cls=<class 'object'>)", ""), kind


@in_virtual_time
async def test_all_that_an_engine_tells_of_itself_survives_encoding():
    world, pipeline = await started(draft="ngram", stages=2, kv_mirror="on")
    assert await Clients(world, pipeline).ask()
    await pipeline.repartition(carried({"layers": [2, 4]}, dict[str, object]))
    for name in "status", "describe", "trace":
        kind = typing.get_type_hints(getattr(EngineClient, name))["return"]
        assert (told := getattr(pipeline, name)()) and carried(told, kind) == told
