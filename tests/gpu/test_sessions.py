"""Workers' sessions on threads of one process, over a strict NCCL and a device that finishes late.

No kernel runs here, since the interpreter cannot share a process among threads.
"""

import queue
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from benchmarks.gpu.launches import intercepted
from cluster.checkpoint.source import ModelSource
from cluster.errors import PipelineError
from cluster.kernels.gpu import cuda
from cluster.kv_messages import NO_KV, KeptBlocks
from cluster.messages import Batch, Chunk, Sampling
from cluster.model.spec import StageSpec
from cluster.model.stage import Stage
from cluster.runtime.transport import calls, messages
from cluster.runtime.transport.activations import InlineLink, NcclLink
from cluster.runtime.transport.links import Service
from cluster.runtime.transport.messages import BatchMessage, Hop, SessionSpec
from cluster.runtime.transport.process_groups import Rendezvous
from cluster.runtime.worker import device_watch
from cluster.runtime.worker.actor import StageWorker
from cluster.runtime.worker.session import Session, WorkerContext
from tests.gpu import ON_GPU
from tests.support import strict_nccl
from tests.support.in_process import steps_of
from tests.support.live import wait_until
from tests.support.peers import HOST, LocalPeer, without_ray

pytestmark = pytest.mark.skipif(ON_GPU, reason="the stand-ins are for a machine with no GPU")
CPU, HERE = torch.device("cpu"), ("127.0.0.1", 0)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    build, one_at_a_time = Session._build, threading.Lock()

    def build_alone(*args):
        with one_at_a_time:
            return build(*args)

    monkeypatch.setattr(Session, "_build", build_alone)
    monkeypatch.setattr(Session, "_watch_receiver", lambda *_: None)  # Only actors answer it.
    monkeypatch.setattr(strict_nccl, "groups", weakref.WeakSet())
    environment = mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo")
    with environment, strict_nccl.stand_ins(), intercepted(lambda _: None):
        yield


def together(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def spec_of(model, stage, stages, timeout_s=20, **more):
    layers = 4 * stage // stages, 4 * (stage + 1) // stages
    own = StageSpec(ModelSource.find(model), [layers], "cuda:0", max_graph_seqs=1)
    return SessionSpec(1, "a stage", own, (stage,), stages, timeout_s, **more)


def loaded(specs):
    def context():
        return WorkerContext(
            HOST,
            compute := ThreadPoolExecutor(1),
            compute,
            ThreadPoolExecutor(1),
            mock.Mock(),
            mock.Mock(),
            lambda: None,
        )

    sessions = [Session(spec, context(), {}) for spec in specs]
    address = sessions[0].on_meet(calls.Meet(1))
    together(
        lambda session: (session.on_meet(calls.Meet(1, address)), session.on_load(calls.Load(1))),
        sessions,
    )
    return sessions


def connected(sessions, may_fall_back=False):
    """What each reports of the link that it sends on."""

    def peer(session):
        (service := Service(HOST)).on_open_link = session.on_open_link
        return LocalPeer(service)

    hops = [Hop(at, "nccl", peer(s), may_fall_back) for at, s in enumerate(sessions)]
    sessions[-1].results = results = queue.SimpleQueue()
    sessions[-1].step_loop.to_engine.set_result(mock.Mock(post=results.put))

    def connect(at):
        sessions[at].allocate(1)
        return sessions[at].on_connect(calls.Connect(1, hops[max(at, 1) : at + 2], []))

    return [link for links in together(connect, range(len(sessions))) for link in links]


def step(sessions, number=0):
    batch = Batch(number, [Chunk([1, 2], 0, [0], Sampling())])
    sessions[0].step_loop.receive(BatchMessage(0, batch))
    return sessions[-1].results.get(timeout=60)


def test_a_long_chain_forms_its_links_at_once_and_tries_what_steps_use(tiny_model, monkeypatch):
    sessions, forming = (
        loaded([spec_of(tiny_model, at, 4) for at in range(4)]),
        threading.Barrier(6),
    )
    start = strict_nccl.StrictNccl._start

    def start_once_all_have(group, *args):
        if not group.formed:
            forming.wait(15)
        return start(group, *args)

    monkeypatch.setattr(strict_nccl.StrictNccl, "_start", start_once_all_have)
    assert connected(sessions) == [(at, "nccl", None) for at in (1, 2, 3)]
    assert [group.formed for group in strict_nccl.groups] == [{"sends": True}] * 6
    assert [span.received_bytes for span in step(sessions).spans] == [0, 192, 192, 192]
    assert [group.formed for group in strict_nccl.groups] == [{"sends": True}] * 6


def test_a_link_that_never_forms_falls_back_only_if_it_may(tiny_model, monkeypatch):
    monkeypatch.setenv(strict_nccl.FORMING_S, "9999")
    specs = [spec_of(tiny_model, at, 2, timeout_s=1) for at in range(2)]
    [(_, kind, why)] = connected(sessions := loaded(specs), may_fall_back=True)
    assert (kind, why) == (
        "socket",
        "link 1 did not form in 1 s: RuntimeError: NCCL did not answer",
    )
    assert step(sessions).spans[1].received_bytes == 192
    with pytest.raises(PipelineError, match="link 1 did not form in 1 s"):
        connected(loaded(specs))


def link_groups(host, name):
    ends = enumerate([host, Rendezvous(*host.address, 20)])
    return together(lambda end: end[1].join(name, 1 - end[0], 2, CPU, "nccl", True), list(ends))


def test_a_receiver_takes_inline_values_and_gives_up_on_announced_ones():
    own, _ = link_groups(Rendezvous(*HERE, 20), "link")
    link, sent = NcclLink(own, CPU, 0.2, threading.Event()), []
    InlineLink().send({"hidden": torch.ones(2)}, sent.append)
    assert link.receive(sent[0])()["hidden"].tolist() == [1, 1]
    with pytest.raises(PipelineError, match="link to the previous stage is cut"):
        link.receive({"hidden": messages.TensorMessage("float32", (2,))})()


def test_aborts_that_wait_for_each_other_all_end():
    host = Rendezvous(*HERE, 20)
    pairs = [link_groups(host, name) for name in "ab"]
    waiting = [own.recv([torch.zeros(1)], 0, 0) for own, _ in pairs]
    host.close()
    assert host.wait_closed() and all(work.is_completed() for work in waiting)


def test_halting_frees_the_graphs_that_would_block_an_abort(tiny_model):
    ranks = loaded([spec_of(tiny_model, 0, 1, rank=rank, ranks=2) for rank in range(2)])
    together(lambda session: (session.on_warm_up(calls.WarmUp(1)), session.allocate(1)), ranks)
    assert steps_of(*(session.stage for session in ranks)) == {"GraphStep"}
    together(Session.halt, ranks)
    assert together(Session.wait_halted, ranks) == [True, True]
    assert [group.has_ended for group in strict_nccl.groups] == [True, True]


def test_every_stages_span_covers_its_devices_work(tiny_model, monkeypatch):
    sessions = loaded([spec_of(tiny_model, at, 2) for at in range(2)])
    connected(sessions)
    waits = []

    def finish(_):
        time.sleep(0.05)
        waits.append(time.time())

    monkeypatch.setattr(cuda, "finish", finish)
    first, last = step(sessions).spans
    [finished] = waits  # The last stage waits as it reads its samples, and not again.
    assert first.start_s < finished <= first.end_s + 1e-3 and first.end_s <= last.start_s


def test_a_step_that_leaves_the_gpu_unusable_is_not_retried(tiny_model, monkeypatch):
    [session] = sessions = loaded([spec_of(tiny_model, 0, 1)])
    connected(sessions)
    monkeypatch.setattr(Stage, "step", mock.Mock(side_effect=RuntimeError("out of memory")))
    assert "out of memory" in step(sessions).error and not session.problem
    monkeypatch.setattr(cuda, "finish", mock.Mock(side_effect=RuntimeError("illegal access")))
    session.step_loop.receive(BatchMessage(0, Batch(1, [])))
    assert "illegal access" in wait_until(lambda: session.problem)


def worker_with_a_stage(model):
    """A function that calls it, and the worker."""

    def ask(call):
        return peer.ask(call).result()

    peer = without_ray(StageWorker)
    ask(calls.OpenSession(spec_of(model, 0, 1, timeout_s=0.1)))
    ask(calls.Load(1))
    ask(calls.Allocate(1, 2))
    return ask, peer.service


@pytest.mark.parametrize(
    ("finish", "words"),
    [(lambda _: 1 / 0, "its GPU failed: .*by zero"), (lambda _: time.sleep(3), "stuck for 0.5 s")],
)
def test_a_worker_whose_gpu_is_lost_fails_its_heartbeat(tiny_model, monkeypatch, finish, words):
    monkeypatch.setattr(device_watch, "LEAST_STUCK_S", 0.5)
    ask, _ = worker_with_a_stage(tiny_model)
    assert ask(calls.AskHeartbeat(0)).problems == {}
    monkeypatch.setattr(cuda, "finish", finish)
    with pytest.raises(PipelineError, match=words):
        wait_until(lambda: not ask(calls.AskHeartbeat(0)), 20)


def test_a_worker_whose_links_do_not_close_fails_its_heartbeat(tiny_model, monkeypatch):
    ask, _ = worker_with_a_stage(tiny_model)
    monkeypatch.setattr(Rendezvous, "wait_closed", lambda _: False)
    ask(calls.Meet(1))
    ask(calls.EndSessions(1, None))
    with pytest.raises(PipelineError, match="NCCL links could not be closed"):
        ask(calls.AskHeartbeat(0))


@pytest.mark.parametrize("freed", ["pool", "weights"])
def test_torchs_cache_is_emptied_after_memory_is_freed(tiny_model, monkeypatch, freed):
    (ask, worker), was_free = worker_with_a_stage(tiny_model), []
    runner = worker._sessions[1].stage._runner
    held = runner.caches[0].keys if freed == "pool" else runner.traced_model.model.model.norm.weight
    reference = weakref.ref(held)
    del runner, held
    monkeypatch.setattr(cuda, "release_memory", lambda _: was_free.append(reference() is None))
    if freed == "pool":
        ask(calls.OffloadKV(1, (KeptBlocks([0], [0], [b""]), *NO_KV[1:])))
    else:
        ask(calls.EndSessions(1, None))
    assert was_free[-1]
