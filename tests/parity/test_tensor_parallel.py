"""Stages split over ranks, on real processes over Gloo, against Transformers."""

import gc
import importlib
import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
from torch import distributed

from cluster.checkpoint.weights import Weights
from cluster.errors import ConfigError
from cluster.kernels.gpu import cuda
from cluster.model.loading.tensor_plan import SPLIT_TYPES
from tests.parity.gguf import samples
from tests.parity.quantized.models import from_sample, rounded_twin
from tests.support import tiny
from tests.support.in_process import Chain, assert_as_transformers, steps_of

CPU_WORKERS, GPU_WORKERS = slice(0, 4), slice(4, 6)
WITHOUT_A_PLAN = ("gpt2", "opt", "stablelm")
PROMPTS = [list(range(40, 80)), [7]]
TIMEOUT = timedelta(seconds=300)  # A rank may wait while another compiles the kernels.


def serve(connection):
    while job := connection.recv():
        path, rank, degree, function, args = job
        try:
            store = distributed.FileStore(path, degree)
            group = distributed.ProcessGroupGloo(store, rank, degree, TIMEOUT)
            connection.send((function(group, *args), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


def fork_workers(connections):
    """One import of Transformers serves every worker."""
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=serve, args=[connection]) for connection in connections]
    gc.freeze()  # Or each worker's collector would copy every page.
    for worker in workers[GPU_WORKERS]:
        worker.start()
    importlib.import_module("cluster.model.backends.cpu")  # The GPU's workers must do without it.
    for worker in workers[CPU_WORKERS]:
        worker.start()
    for worker in workers:
        worker.join()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    context = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(GPU_WORKERS.stop)), strict=True)
    parent = context.Process(target=fork_workers, args=[theirs])
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", TRITON_INTERPRET="1"):
        parent.start()
    for connection in theirs:
        connection.close()

    def on_ranks(degree, function, *args, workers=CPU_WORKERS):
        path, connections = str(tmp_path_factory.mktemp("group") / "store"), ours[workers][:degree]
        for rank, connection in enumerate(connections):
            connection.send((path, rank, degree, function, args))
        results, errors = zip(*(connection.recv() for connection in connections), strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return results

    yield on_ranks
    for connection in ours:
        connection.send(None)
    parent.join()


def generate(group, model, cuts, quantize=None):
    chain = Chain(model, cuts, group=group, quantize=quantize)
    assert not any(stage.compiler.fused for stage in chain.stages)
    return chain.greedy(PROMPTS, 2, budget=32)


def assert_ranks_are_right(model, ranks, prompts=PROMPTS):
    assert_as_transformers(model, prompts, ranks[0])
    for results in ranks[1:]:
        for (_, logits), (_, first) in zip(results, ranks[0], strict=True):
            assert np.array_equal(logits, first)


@pytest.mark.parametrize("family", SPLIT_TYPES)
def test_every_family_on_two_ranks(on_ranks, tmp_path, family):
    layers = len(tiny.FAMILIES[family].get("layer_types", ())) or 2
    model = tiny.save_model(tmp_path, family, num_hidden_layers=layers)
    assert_ranks_are_right(model, on_ranks(2, generate, model, (0, layers)))


def refusal(group, model):
    with pytest.raises(ConfigError) as caught:
        Chain(model, (0, 4), group=group)
    return str(caught.value)


@pytest.mark.parametrize("family", WITHOUT_A_PLAN)
def test_a_family_without_a_plan_is_refused_by_name(on_ranks, tmp_path, family):
    for message in on_ranks(2, refusal, tiny.save_model(tmp_path, family)):
        assert f"{family!r} has no tp_plan" in message


def test_two_stages_with_biases_and_more_ranks_than_kv_heads(on_ranks, tmp_path):
    model = tiny.save_model(tmp_path, num_hidden_layers=2, attention_bias=True, mlp_bias=True)
    assert_ranks_are_right(model, on_ranks(4, generate, model, (0, 1, 2)))


@pytest.mark.parametrize(
    ("family", "options"),
    [("cohere", {"use_qk_norm": True}), ("phi", {"qk_layernorm": True})],
)
def test_norms_over_heads(on_ranks, tmp_path, family, options):
    model = tiny.save_model(tmp_path, family, num_hidden_layers=2, **options)
    assert_ranks_are_right(model, on_ranks(2, generate, model, (0, 2)))


def test_int8_is_rounded_alike_on_any_ranks(on_ranks, tmp_path):
    model = tiny.save_model(tmp_path / "model", num_hidden_layers=2, attention_bias=True)
    ranks = on_ranks(4, generate, model, (0, 2), "int8")
    assert_ranks_are_right(rounded_twin(model, "int8"), ranks)


@pytest.mark.slow
def test_a_gguf_file_whose_blocks_are_cut_between_ranks(on_ranks):
    path = samples.sample("dense")
    samples.assert_as_transformers(path, PROMPTS, on_ranks(2, generate, str(path), (0, 2))[0])


@pytest.mark.parametrize("sample", ["awq", "gptq-reordered"])
def test_a_quantized_checkpoint_on_two_ranks(on_ranks, tmp_path, sample):
    folder, twin = from_sample(sample, tmp_path)
    assert_ranks_are_right(twin, on_ranks(2, generate, folder, (0, 2)))


def footprint(group, model):
    """Bytes read from the checkpoint, and KV bytes for a token, of the middle layers."""
    sizes, pieces, read = [], Weights.pieces, Weights.read

    def counted_pieces(*args):
        for first, piece in pieces(*args):
            sizes.append(piece.nbytes)
            yield first, piece

    def counted_read(weights, name, part=None):
        tensor = read(weights, name, part)
        sizes.append(0 if part else tensor.nbytes)  # A part is read in pieces.
        return tensor

    with mock.patch.multiple(Weights, pieces=counted_pieces, read=counted_read):
        [stage] = Chain(model, (1, 3), group=group).stages
    held = sum(
        pages.rows.nbytes for cache in stage._runner.caches.values() for pages in cache.pages
    )
    assert held == 32 * stage.kv_bytes_per_token  # A new stage has one block.
    return sum(sizes), stage.kv_bytes_per_token


@pytest.mark.parametrize("degree", [2, 4])
def test_a_rank_reads_only_its_slices_and_holds_only_its_kv(on_ranks, tmp_path, degree):
    kv_heads = 1  # Of the model's two.
    split, key_and_value, norms = 2 * 48 * 48 + 3 * 48 * 72, 2 * kv_heads * 12 * 48, 2 * 48
    read_bytes = 2 * 4 * (split // degree + key_and_value + norms)
    kv_bytes = 2 * 4 * kv_heads * (12 + 12)
    assert set(on_ranks(degree, footprint, tiny.save_model(tmp_path))) == {(read_bytes, kv_bytes)}


def generate_on_the_gpu_backend(group, model, prompts, failing_rank):
    chain = Chain(model, (0, 2), group=group, device="interpreter", dtype="float32")
    capture = mock.Mock(side_effect=RuntimeError if group.rank() == failing_rank else lambda w: w)
    with mock.patch.object(cuda.Recorder, "capture", capture):
        results = chain.greedy(prompts, 2)
    return (
        results,
        steps_of(chain.stages[0]) == {"GraphStep"},
        sys.modules.keys() & {"numba", "ray"},
    )


@pytest.mark.parametrize("failing_rank", [None, 1])
def test_the_gpu_backend_keeps_graphs_on_all_ranks_or_none(on_ranks, tmp_path, failing_rank):
    model = tiny.save_model(tmp_path, num_hidden_layers=2, attention_bias=True)
    prompts = [[1, 2, 3], [4], [5, 6]]  # Three decodes are padded to four only in a graph.
    ranks = on_ranks(
        2, generate_on_the_gpu_backend, model, prompts, failing_rank, workers=GPU_WORKERS
    )
    results, graphs, imported = zip(*ranks, strict=True)
    assert_ranks_are_right(model, results, prompts)
    assert graphs == (failing_rank is None,) * 2
    assert not any(imported)
