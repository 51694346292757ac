"""Inside a step, the host never waits for the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.launches import intercepted
from cluster.kernels.gpu import cuda
from cluster.messages import Chunk, LogitsEdits, Sampling
from cluster.model.backends import cuda_sampler
from cluster.model.fusion import recipe, trial
from cluster.model.fusion.attention import Attention
from cluster.model.fusion.mlp import Mlp
from tests.gpu import needs_gpu
from tests.gpu.models import open_stage, save_two_layers
from tests.support import tiny
from tests.support.in_process import steps_of

FIRST, LAST = (0, 1), (1, 2)
SAMPLING = Sampling(temperature=0.8, top_p=0.9, top_k=5, logprobs=2)
MIXED = [Chunk([1, 2, 3], 0, [0], None, 0), Chunk([4], 0, [1], SAMPLING, 1)]
DECODES = [Chunk([4], 3, [0], SAMPLING, 0)]
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1000.0}
MECHANISMS = "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next", "lfm2", "bamba"
MECHANISMS += "deepseek_v32", "deepseek_v4", "llama4_text", "qwen4_text"
MODELS = [
    *(pytest.param(family, {}, id=family) for family in (*tiny.FAMILIES, *MECHANISMS)),
    pytest.param("gpt2", {"pad_token_id": 0}, id="padding check"),
    pytest.param("llama", {"rope_parameters": DYNAMIC}, id="dynamic rope"),
    pytest.param(
        "gemma3_text",
        {"rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": DYNAMIC}},
        id="dynamic rope by layer",
    ),
]


class DeviceOnly(TorchDispatchMode):
    """Enforces a GPU's synchronisation rules on tensors on the meta device.

    Those have no values, so torch refuses `.item()`, `.tolist()` and shapes that depend on data.
    This also refuses to mix them with host tensors, which a GPU would copy in and wait for.
    """

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        result = operation(*args, **options or {})
        tensors = [t for t in tree_leaves((args, options, result)) if isinstance(t, torch.Tensor)]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{operation} mixes devices"
        return result


@pytest.fixture
def on_meta(monkeypatch):
    """Return the list of tensors read to the host. Async copies and kernel launches do nothing."""
    reads, copy_in = [], cuda.copy_in

    def upload(source, device):
        with _disable_current_modes():
            return source.to(device)

    def read(tensor):
        reads.append(tensor)
        return torch.zeros(tensor.shape)

    monkeypatch.setattr(cuda, "find_device", lambda _: torch.device("meta"))
    monkeypatch.setattr(trial, "agree", lambda *_: True)  # Trials need values.
    # Many of Transformers' routers and gates would fail theirs, so check those as they are.
    monkeypatch.setattr(recipe, "KINDS", [recipe.Norm, Attention, Mlp, recipe.Layer])
    monkeypatch.setattr(cuda, "upload", upload)
    monkeypatch.setattr(cuda, "copy_in", lambda to, source: copy_in(to, upload(source, to.device)))
    monkeypatch.setattr(torch.Tensor, "cpu", read)
    with intercepted(lambda _: None):
        yield reads


def assert_only_samples_are_read(model, chunks, request):
    reads = request.getfixturevalue("on_meta")  # Patch only after the model is saved.
    stage = open_stage(model, [FIRST, LAST], max_graph_seqs=1)
    assert steps_of(stage) == {"GraphStep"}
    reads.clear()
    with DeviceOnly():
        boundary = stage.step(FIRST, chunks, {})
        assert boundary["hidden"].is_meta and not reads
        assert len(stage.step(LAST, chunks, boundary)) == len(reads) == 1


@pytest.mark.parametrize(("family", "options"), MODELS)
def test_an_eager_step_reads_back_only_its_samples(tmp_path, request, family, options):
    assert_only_samples_are_read(save_two_layers(tmp_path, family, **options), MIXED, request)


@pytest.mark.parametrize("family", ["llama", *MECHANISMS])
def test_a_replayed_step_reads_back_only_its_samples(tmp_path, request, family):
    assert_only_samples_are_read(save_two_layers(tmp_path, family), DECODES, request)


def test_a_step_with_logits_edits_reads_back_only_its_samples(tmp_path, request):
    sampling = SAMPLING._replace(
        logits_edits=LogitsEdits({1: 2.0}, bytes(4), 1.1, {2: -1.0}, b"\7", 0.1)
    )
    assert_only_samples_are_read(save_two_layers(tmp_path), [Chunk([4], 3, [0], sampling)], request)


@needs_gpu
@pytest.mark.parametrize(
    ("family", "options"), [pytest.param("qwen3_moe", {}, marks=pytest.mark.smoke), *MODELS]
)
def test_cuda_sees_no_synchronisation(tmp_path, family, options):
    stage = open_stage(
        save_two_layers(tmp_path, family, **options), [FIRST, LAST], max_graph_seqs=1
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        for chunks in (MIXED, DECODES):
            logits = stage.forward(LAST, chunks, stage.step(FIRST, chunks, {})).logits
            chosen = cuda_sampler.choose(logits, [(SAMPLING, 4)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert steps_of(stage) == {"GraphStep"} and chosen.isfinite().all()
