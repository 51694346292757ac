"""A model's files change while real stages serve it."""

import contextlib
import json
import shutil

import psutil
import pytest
from safetensors.torch import load_file, save

from cluster import ModelError, PipelineError
from cluster.runtime.nodes import survey
from serving import LLM
from tests.support import tiny
from tests.support.damage import overwrite
from tests.support.faults import repartition
from tests.support.live import wait_until

PROMPT = [5, 200, 17, 99]
CAUSE = "model.safetensors was altered"
METADATA = {"format": "pt", "made_for": "replacing"}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    """With files of their own, since the cache may have good copies of the usual model's."""
    root = tmp_path_factory.mktemp("replaced")
    made = [shutil.copytree(tiny_model, root / name) for name in ("model", "draft")]
    for path in (folder / "model.safetensors" for folder in made):
        path.write_bytes(save(load_file(path), METADATA))
    return made


@pytest.fixture(scope="module")
def llm(folders, shared_ray):
    model, draft = map(str, folders)
    with LLM(model, layers=[2, 2], draft=draft, spares=0, kv_mirror="off") as running:
        yield running


@pytest.fixture
def answers_as_before(llm, tiny_model):
    expected = tiny.oracle_greedy(tiny_model, PROMPT, 12)
    return lambda: llm.generate(PROMPT, max_tokens=12, ignore_eos=True)[0].token_ids == expected


@contextlib.contextmanager
def with_other_weights(folder):
    """In the same file, with the same size and time."""
    before = (path := folder / "model.safetensors").read_bytes()
    other = save({name: -tensor for name, tensor in load_file(path).items()}, METADATA)
    assert len(other) == len(before)
    overwrite(path, other)
    try:
        yield
    finally:
        overwrite(path, before)


def kill_the_last_stage(llm):
    psutil.Process(llm.describe()["stages"][-1]["pids"][0]).kill()


def test_a_recovery_waits_for_its_own_weights_and_keeps_its_own_config(
    llm, folders, answers_as_before
):
    config = json.loads((path := folders[0] / "config.json").read_text())
    path.write_text(json.dumps(config | {"rms_norm_eps": 1.0}))
    with with_other_weights(folders[0]):
        kill_the_last_stage(llm)
        wait_until(lambda: CAUSE in llm.describe()["detail"])
        state = llm.describe()
        assert state["state"] == "recovering" and "Put the files back" in state["detail"]
    wait_until(lambda: llm.describe()["state"] == "ready")
    assert answers_as_before()


def test_a_move_that_would_mix_weights_fails_and_the_old_chain_serves_on(
    llm, folders, answers_as_before
):
    with with_other_weights(folders[0]):
        with pytest.raises(PipelineError, match=CAUSE):
            repartition(llm, layers=[1, 3])
        assert llm.describe()["state"] == "ready" and answers_as_before()
        pipeline = llm._local.pipeline  # An automatic move asks this first.
        with pytest.raises(ModelError, match=f"no node can load the model: .*{CAUSE}"):
            survey.check_access(pipeline.model.source, 4, [], pipeline.settings.cluster)


@pytest.mark.slow
def test_a_lost_draft_is_not_replaced_by_another_model(llm, folders, answers_as_before):
    with with_other_weights(folders[1]):
        psutil.Process(llm.describe()["draft"]["pid"]).kill()
        wait_until(lambda: any(f"draft/{CAUSE}" in e["detail"] for e in llm.describe()["events"]))
        assert not llm.describe()["draft"]["is_ready"] and answers_as_before()
    wait_until(lambda: llm.describe()["draft"]["is_ready"])
