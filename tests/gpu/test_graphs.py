"""Decode batches through CUDA graphs or, without a GPU, through a recording that mimics one."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.launches import intercepted
from cluster.kernels.gpu import cuda
from cluster.messages import BLOCK_TOKENS, Chunk, Sampling
from cluster.model.backends.base import BOUNDARY, Wanted
from cluster.model.runner import Runner
from cluster.model.steps.cuda import bucket_sizes
from tests.gpu import DEVICE, ON_GPU
from tests.gpu.models import WHOLE, open_stage, random_prompts, save_two_layers
from tests.support import tiny
from tests.support.in_process import stage_of, steps_of
from tests.support.reranker import assert_reranks

FIRST, LAST = (0, 1), (1, 2)
EXACT = {"device": DEVICE, "dtype": "float32"}


class Tape(TorchDispatchMode):
    """Like a graph, it repeats the same operations on the same memory, and runs no model code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        if operation.overloadpacket in (torch.ops.aten.item, torch.ops.aten._local_scalar_dense):
            raise RuntimeError("a value cannot be read while a graph is captured")
        result = operation(*args, **options or {})
        self.calls.append((operation, args, options or {}, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for operation, args, options, result in self.calls:
            fresh = operation(*args, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class StandInCuda:
    """The parts of `torch.cuda` that `Recorder` uses, with tapes for graphs."""

    def __init__(self):
        self.current = mock.Mock(name="the default stream")

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def graph(self, tape, pool, stream, capture_error_mode):
        """As in torch, a capture that fails leaves its stream current."""

        def record(launch):
            tape.calls.append((lambda: launch.run() and None, (), {}, None))

        before, self.current = self.current, stream
        with intercepted(record), tape:
            yield
        self.current = before


@pytest.fixture
def taped(monkeypatch):
    if ON_GPU:
        return
    stand_in, real = StandInCuda(), cuda.Recorder
    for name in "current_stream", "stream", "graph":
        monkeypatch.setattr(torch.cuda, name, getattr(stand_in, name))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(cuda, "_stream", lambda *_: mock.Mock(name="a stream for captures"))
    monkeypatch.setattr(cuda, "Recorder", lambda _: real(torch.device("cuda")))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_two_layers(tmp_path_factory.mktemp("llama"))


def through_both_ranges(stage, chunks):
    boundary = stage.step(FIRST, chunks, {})
    return boundary["hidden"], stage.forward(LAST, chunks, boundary).logits


def test_bucket_sizes():
    assert [bucket_sizes(most) for most in (1, 3, 20)] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 20]]
    assert bucket_sizes(128)[-4:] == [56, 64, 96, 128]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("llama", marks=pytest.mark.smoke),
        pytest.param("qwen3_moe", marks=pytest.mark.smoke),
        pytest.param("lfm2", marks=pytest.mark.smoke),
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("gpt_oss", "qwen3_next", "bamba")),
        *(
            pytest.param(f, marks=pytest.mark.slow)
            for f in ("deepseek_v32", "deepseek_v4", "qwen4_text")
        ),
    ],
)
def test_replays_equal_eager_steps_and_outlive_later_ones(tmp_path, family, taped, monkeypatch):
    model = save_two_layers(tmp_path, family)
    eager, graphed = (
        stage_of(model, [FIRST, LAST], max_graph_seqs=most, **EXACT) for most in (0, 4)
    )
    chunk = partial(Chunk, sampling=Sampling())
    prompts = zip(random_prompts(3, 31, 2), (0, 3, 2), strict=True)
    prefill = [chunk(ids, 0, [block], slot=slot) for slot, (ids, block) in enumerate(prompts)]
    # Three rows are padded to four. Then the batch shrinks, and a request enters a new block.
    steps = [
        [chunk([7], 3, [0], slot=0), chunk([8], 31, [3], slot=1), chunk([9], 2, [2], slot=2)],
        [chunk([5], 32, [3, 1], slot=1), chunk([6], 4, [0], slot=0)],
    ]
    for stage in (eager, graphed):
        stage.allocate(1)
        stage.allocate(4, 3)  # This invalidates the first pool's graphs.
        through_both_ranges(stage, prefill)
    expected = [through_both_ranges(eager, chunks) for chunks in steps]
    monkeypatch.delattr(Runner, "run")
    torch.testing.assert_close(
        [through_both_ranges(graphed, chunks) for chunks in steps], expected, atol=1e-4, rtol=0
    )


def test_graphs_give_what_a_new_head_wants(model, taped, monkeypatch):
    assert_reranks(model, (0, 1, 2), "GraphStep", monkeypatch, max_graph_seqs=1, **EXACT)


def test_padding_rows_write_only_to_the_spare_block(model):
    stage = open_stage(model, [FIRST], blocks=3, max_graph_seqs=4)
    [cache] = stage._runner.caches.values()
    cache.keys.zero_()
    stage.step(FIRST, [Chunk([1], 0, [block], None) for block in (2, 0, 1)], {})
    written = cache.keys.flatten(1).any(dim=1).nonzero().flatten().tolist()
    assert written == [block * BLOCK_TOKENS for block in range(4)]


def test_other_batches_run_eagerly(model):
    steps = open_stage(model, [FIRST, LAST], max_graph_seqs=2).compiler.steps
    first = partial(steps[FIRST].covers, wanted=BOUNDARY)
    last = partial(steps[LAST].covers, wanted=Wanted(logits=True))
    decode, unsampled = Chunk([1], 0, [0], Sampling()), Chunk([1], 0, [1], None)
    assert last([decode] * 2) and first([decode, unsampled])
    assert not last([decode] * 3) and not last([decode], wanted=Wanted(logits_of=True))
    assert not last([decode, unsampled])
    assert not first([decode, Chunk([1, 2], 0, [1], None)])


def assert_falls_back(model, caplog, reason):
    stage = open_stage(model, max_graph_seqs=2, **EXACT)
    assert steps_of(stage) == {"EagerStep"}
    stage.allocate(4)
    [warning] = [record.message for record in caplog.records if "CUDA graphs" in record.message]
    assert steps_of(stage) == {"EagerStep"} and reason in warning
    [prompt] = random_prompts(3)
    decodes = [[Chunk([token], at, [0], Sampling())] for at, token in enumerate(prompt)]
    logits = torch.cat([stage.forward(WHOLE, chunks, {}).logits for chunks in decodes])
    torch.testing.assert_close(logits.cpu(), tiny.oracle_logits(model, prompt), atol=1e-3, rtol=0)


def test_a_failed_capture_is_logged_once_and_steps_go_on(model, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("out of graph memory")

    monkeypatch.setattr(cuda.Recorder, "capture", refuse)
    assert_falls_back(model, caplog, "out of graph memory")


@pytest.mark.smoke
def test_a_capture_that_cuda_itself_refuses(model, taped, monkeypatch, caplog):
    """The last graph is refused, after the others have been made."""
    run, stream = Runner.run, torch.cuda.current_stream()

    def run_and_read(*args, **options):
        output = run(*args, **options)
        if output.logits is not None and len(output.logits) == 1:
            output.logits.sum().item()
        return output

    monkeypatch.setattr(Runner, "run", run_and_read)
    assert_falls_back(model, caplog, "captur" if ON_GPU else "a value cannot be read")
    assert torch.cuda.current_stream() == stream
