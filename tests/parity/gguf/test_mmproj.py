"""Images through an mmproj file, and which file that is."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest

from cluster.checkpoint.gguf.candidates import candidates_for
from cluster.checkpoint.gguf.projectors import PROJECTORS
from cluster.checkpoint.pinning import identity_of
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.config import load_settings
from cluster.errors import ModelError
from cluster.model.hf.families import read_family
from cluster.model.hf.vision import VisionSpec
from cluster.plan.costs import Costs
from cluster.plan.devices import ANY_CPU
from cluster.plan.splits.split import LayerRange
from cluster.runtime.model_info import inspect_model
from serving.batch.conditions import conditions_of, differences
from tests.parity.gguf import cases
from tests.parity.gguf.edited import keys_of, rewritten, write
from tests.parity.gguf.image_cases import CASES
from tests.parity.test_images import ask, assert_as_transformers, generator_for
from tests.support.damage import flip_a_bit
from tests.support.multimodal import asking, noise
from tests.support.stand_in_hub import REPO, serving_as_the_hub

FOLDER = Path(__file__).with_name("files") / "images"
PASSED = Path(__file__).with_name("image_cases.txt")
PARTS = ["What is ", noise(0), " or ", noise(1, 16, 20), "?"]
QWEN = FOLDER / "qwen3vl"


def assert_answers(model, expected):
    generator = generator_for(str(model), stage_options={"activations": "exact"})
    generator.engine.reset(blocks=128)
    assert_as_transformers(ask(generator, asking(*PARTS), max_tokens=4), tuple(expected))


def test_the_records_are_those_that_passed_the_sweep():
    passed = cases.passed(PASSED)
    assert passed.keys() == CASES.keys()
    assert {*passed.values()} == {(one.name, k) for one in PROJECTORS for k in one.model_types}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.is_kept])
def test_two_stages_answer_as_the_model_that_was_converted(name):
    expected = json.loads((FOLDER / name / "answer.json").read_text())
    assert_answers(FOLDER / name / "model.gguf", expected)


def test_rounded_activations_give_one_answer_in_any_chunks():
    generator = generator_for(str(QWEN / "model.gguf"), stage_options={"activations": "int8"})
    answers = []
    for budget in 500, 7:
        generator.engine.reset(budget=budget)
        answers += ask(generator, asking(*PARTS), max_tokens=4)["choices"]
    exact = json.loads((QWEN / "answer.json").read_text())[2][0]
    assert answers[0] == answers[1]
    assert 0 < abs(answers[0]["logprobs"]["content"][0]["logprob"] - exact) < 0.2


@pytest.mark.parametrize(
    ("model", "others", "is_on_hub", "expected"),
    [
        (
            "A-8B-UD-Q4_K_XL",
            "A-8B-Q8_0 mmproj-F32 mmproj-Q8_0 mmproj-F16 mmproj-BF16",
            False,
            "mmproj-BF16:likely mmproj-F16:likely mmproj-F32:likely mmproj-Q8_0:likely",
        ),
        (
            "A.i1-IQ2_M",
            "B-Q4_0 mmproj-B-bf16 mmproj-BF16 a.mmproj-f16",
            False,
            "a.mmproj-f16:likely mmproj-BF16:none",
        ),
        ("A-Q4_0", "mmproj-B mmproj-model-f16", False, "mmproj-model-f16:likely mmproj-B:none"),
        ("model", "mmproj-B-f16", False, "mmproj-B-f16:likely"),
        ("Q2_K/A-Q2_K-00001-of-00002", "mmproj-B x/mmproj-A", True, "mmproj-B:published"),
        ("A-Q4_0", "B-Q4_0 mmproj-F16", True, "mmproj-F16:none"),
        ("A-Q4_0", "mtp-A-Q8_0 mmproj-F16", True, "mmproj-F16:published"),
    ],
)  # fmt: skip
def test_the_names_in_a_folder_rank_its_mmproj_files(model, others, is_on_hub, expected):
    names = [f"{name}.gguf" for name in [model, *others.split()]]
    found = candidates_for(names[0], names, is_on_hub)
    assert [f"{one.name[:-5]}:{one.evidence}" for one in found] == expected.split()


@pytest.fixture
def model(tmp_path):
    (tmp_path / "models").mkdir()
    return Path(shutil.copy(QWEN / "model.gguf", tmp_path / "models" / "A-Q8_0.gguf"))


def beside(model, name="mmproj-F16.gguf", changes=(), sample=QWEN):
    return rewritten(sample / "mmproj.gguf", model.with_name(name), dict(changes))


def why_no_images(model):
    """The text is served all the same."""
    source = ModelSource.find(str(model))
    assert source.weight_names() == list(source.gguf)
    with pytest.raises(ModelError) as raised:
        VisionSpec.of(source.folder(), read_family(source.folder()))
    return str(raised.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"clip.vision.projection_dim": 96}, "another model's: its features have 96 values"),
        ({"clip.vision.is_deepstack_layers": [True, False, False]}, "to 1 layers, and not to 2"),
        ({"clip.projector_type": "gemma3"}, "not read with a model of type qwen3_vl_text"),
        ({"clip.projector_type": "mlp"}, "a projector of type 'mlp'"),
        ({"clip.has_vision_encoder": None}, "has no vision encoder"),
        ({"clip.vision.window_size": 4}, "clip.vision.window_size = 4, which"),
        ({"clip.vision.block_count": 1 << 20}, "more than it has tensors"),
        ({"clip.vision.feed_forward_length": 65}, "but its settings call for"),
        ({"clip.vision.attention.head_count": 3}, "clip.vision.attention.head_count = 3"),
        ({"clip.vision.image_size": 1 << 20}, "image_size = 1048576, which cannot be right"),
        ({"clip.vision.image_std": [1.0, 0.0, 1.0]}, "clip.vision.image_std"),
    ],
)
def test_a_file_that_does_not_fit_is_passed_over_unless_it_was_given(model, changes, words):
    mmproj = beside(model, changes=changes)
    assert words in why_no_images(model)
    with pytest.raises(ModelError, match=words):
        ModelSource.find(str(model), mmproj=str(mmproj)).folder()


def test_a_damaged_file_gives_way_to_the_next(model):
    assert "no mmproj file is beside it" in why_no_images(model)
    model.with_name("mmproj-BF16.gguf").write_bytes((QWEN / "mmproj.gguf").read_bytes()[:5000])
    assert "mmproj-BF16.gguf is truncated" in why_no_images(model)
    beside(model)
    assert ModelSource.find(str(model)).mmproj() == "mmproj-F16.gguf"


def test_a_file_that_fits_needs_a_name_that_shows_it_to_be_the_model_s(model, tmp_path):
    other = beside(model, changes={"general.name": "Thinking"})
    assert "is of 'Thinking' and not of 'Published'" in why_no_images(model)
    assert ModelSource.find(str(model), mmproj=other.name).mmproj() == other.name
    elsewhere = other.rename(tmp_path / "blob")
    assert ModelSource.find(str(model), mmproj=str(elsewhere)).mmproj() == str(elsewhere)

    beside(model, changes={"general.name": None})
    assert ModelSource.find(str(model)).mmproj() == other.name
    model.with_name("B-Q8_0.gguf").touch()
    assert "may be another model's" in why_no_images(model)
    beside(model, "mmproj-F32.gguf", {"general.name": "PUBLISHED."})
    assert ModelSource.find(str(model)).mmproj() == "mmproj-F32.gguf"


def test_a_vocabulary_without_the_image_s_token_takes_no_images(model):
    text = shutil.copy(FOLDER / "idefics3" / "model.gguf", model)
    beside(model, sample=FOLDER / "ministral3")
    assert "this one has no token [IMG]" in why_no_images(text)


def test_a_name_that_is_no_mmproj_file_is_an_error(model, tiny_model):
    with pytest.raises(ModelError, match=r"there is no file none .*--max-images 0"):
        ModelSource.of(load_settings(model, mmproj="none").model)
    with pytest.raises(ModelError, match="takes no --mmproj"):
        ModelSource.find(tiny_model, mmproj=str(beside(model)))


def test_it_is_part_of_the_identity_and_output_from_before_it_resumes(model):
    def identity(**settings):
        return identity_of(ModelSource.of(load_settings(model, **settings).model))

    alone, mmproj = identity(), beside(model)
    first, without = identity(), identity(max_images=0)
    assert identity(mmproj=str(shutil.copy(mmproj, model.with_name("0")))).digest == first.digest
    flip_a_bit(mmproj, mmproj.stat().st_size - 100)
    second = identity()
    assert without.digest == alone.digest
    assert len({one.weights_digest for one in (alone, first, second)}) == 3
    alone, first, second = (
        conditions_of(one, None, load_settings(model)) for one in (alone, first, second)
    )
    assert not differences(alone, first)
    assert differences(first, second) == ["another mmproj file"]
    assert differences(first, alone) == ["a mmproj file (this run has none)"]


def test_the_plan_counts_an_encoder_at_its_own_precision(model):
    def weight_bytes(**settings):
        described = inspect_model(load_settings(model, **settings).pipeline).description
        whole = Costs(described, "auto").of_ranges(ANY_CPU, [LayerRange(0, 0, 2)])
        return whole.weight_bytes, described.encoder_parameters

    tensors = [
        SimpleNamespace(name=t.name, data=gguf.dequantize(t.data, t.tensor_type), tensor_type=None)
        for t in gguf.GGUFReader(QWEN / "mmproj.gguf").tensors
    ]
    write(model.with_name("mmproj-F32.gguf"), keys_of("images/qwen3vl/mmproj"), tensors)
    (total, parameters), (text, _) = weight_bytes(), weight_bytes(max_images=0)
    assert total - text == 4 * parameters == sum(tensor.data.nbytes for tensor in tensors)


def test_one_that_the_hub_lists_but_does_not_give_stops_no_text(model, tmp_path, monkeypatch):
    beside(model, "mmproj-gated.gguf")
    with serving_as_the_hub({"main": model.parent}, tmp_path, monkeypatch) as hub:
        ModelSource.find(f"{REPO}:Q8_0", images=False).fetch(model.name)
        hub.token = "now needed"
        assert not inspect_model(load_settings(f"{REPO}:Q8_0").pipeline).description.encoder


def test_a_repository_s_is_planned_from_its_start_and_downloaded_alone(
    model, tmp_path, monkeypatch
):
    for kind in ("F16", "F32"):
        beside(model, f"mmproj-{kind}.gguf", {"general.name": "The base model"})
    with serving_as_the_hub({"main": model.parent}, tmp_path, monkeypatch) as hub:
        planned = inspect_model(load_settings(f"{REPO}:Q8_0").pipeline, with_rounded=True)
        assert planned.description.encoder and not hub.sent
        Weights(planned.source, lambda *_: None).read("model.visual.pos_embed.weight")
        assert hub.sent == [("mmproj-F16.gguf", 0)]
        named = ModelSource.find(f"{REPO}:Q8_0", mmproj="mmproj-F32.gguf")
        assert identity_of(named).digest != identity_of(planned.source).digest
        with pytest.raises(ModelError, match=r"has no x\. Its mmproj files: mmproj-F"):
            ModelSource.find(f"{REPO}:Q8_0", mmproj="x")
