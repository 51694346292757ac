"""GGUF files as people have them: in parts, on the Hub, cut short, or of another type."""

import random
import shutil
import struct

import gguf
import numpy as np
import pytest

from cluster.checkpoint.gguf import names
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.config import load_settings
from cluster.errors import ModelError, StagecoachError
from cluster.runtime.model_info import inspect_model
from serving.batch.fingerprint import model_prefix
from tests.parity.gguf.samples import FOLDER, sample
from tests.support import tiny
from tests.support.stand_in_hub import REPO, serving_as_the_hub

WHOLE, PARTS = sample("qwen3"), sorted(FOLDER.glob("parts/*.gguf"))


def contents(model):
    source = ModelSource.find(str(model))
    weights = Weights(source, lambda *_: None)
    small = {n: (source.folder() / n).read_text() for n in ("config.json", "tokenizer.json")}
    return small, {
        name: b"".join(map(np.ndarray.tobytes, weights.runs(name))) for name in weights.names()
    }


def refusal(model):
    with pytest.raises(ModelError) as caught:
        ModelSource.find(str(model)).folder()
    return str(caught.value)


def test_any_part_names_the_whole_model():
    assert len(PARTS) == 3 and contents(PARTS[0]) == contents(PARTS[2]) == contents(WHOLE)


def test_a_missing_or_renamed_part_is_named(tmp_path):
    copies = [shutil.copy(part, tmp_path) for part in PARTS[:2]]
    assert f"{PARTS[2].name} is missing" in refusal(copies[0])
    assert "is part 1 of 3" in refusal(shutil.copy(PARTS[0], tmp_path / "alone.gguf"))


def test_other_files_beside_it_and_its_name_change_nothing(tmp_path):
    tiny.save_model(tmp_path)
    for name in "My Modèle.GGUF", "sha256-0123":  # The second is as Ollama keeps it.
        assert contents(shutil.copy(WHOLE, tmp_path / name)) == contents(WHOLE)


def test_a_folder_of_them_says_to_name_one(tmp_path):
    shutil.copy(WHOLE, tmp_path)
    assert f"as in {tmp_path}/qwen3.gguf" in refusal(tmp_path)


def test_a_file_that_is_cut_anywhere_says_so(tmp_path):
    data, draw = WHOLE.read_bytes(), random.Random(0)
    start = gguf.GGUFReader(WHOLE).data_offset
    cuts = 4, 9, 24, start, len(data) - 33, *draw.sample(range(4, start), 20)
    for cut in *cuts, *draw.sample(range(start, len(data) - 32), 5):
        (path := tmp_path / f"{cut}.gguf").write_bytes(data[:cut])
        assert f"{cut}.gguf is truncated or damaged, at {cut:,} bytes" in refusal(path)
    for text in b"", b"<html>Not found</html>":
        (path := tmp_path / "page.gguf").write_bytes(text)
        assert "is not a GGUF file" in refusal(path)


@pytest.mark.parametrize(("number", "words"), [(26, "type I32"), (211, "ggml type 211")])
def test_another_type_is_refused_by_name(tmp_path, number, words):
    data, name = bytearray(WHOLE.read_bytes()), b"blk.0.attn_q_norm.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 8, number)
    (path := tmp_path / "other.gguf").write_bytes(data)
    assert words in refusal(path)


def test_another_architecture_is_refused_by_name(tmp_path):
    (path := tmp_path / "other.gguf").write_bytes(WHOLE.read_bytes().replace(b"qwen3", b"rwkv7"))
    assert "architecture 'rwkv7'" in refusal(path)


def test_it_is_not_quantized_again():
    with pytest.raises(StagecoachError, match=r"quantized already \(gguf\)"):
        inspect_model(load_settings(str(WHOLE), quantize="int4"))


def test_a_changed_file_is_read_anew_and_is_another_model_to_a_batch(tmp_path):
    path, seen = tmp_path / "model.gguf", []
    for name in "qwen3", "llama3":
        shutil.copy(sample(name), path)
        assert contents(path) == contents(sample(name))
        seen.append(model_prefix(ModelSource.find(str(path))))
    assert seen[0] != seen[1] == model_prefix(ModelSource.find(str(sample("llama3"))))


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("q4_k", ["m.q4_k.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("IQ2_M", ["imatrix/m-mtp-IQ2_M.gguf"]),
        ("m-Q2_K-imatrix.gguf", ["m-Q2_K-imatrix.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_name_on_the_hub_picks_its_files(wanted, found):
    listed = ["m-Q4_K_M.gguf", "m.q4_k.gguf", "m-f16.gguf", "m-bf16.gguf", "mmproj-F16.gguf"]
    listed += [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    listed += ["mtp-m-Q8_0.gguf", "MTP/mtp-m-F16.gguf", "dflash-m-Q4_K_M.gguf"]
    listed += ["imatrix/m-mtp-IQ2_M.gguf", "m-Q2_K-imatrix.gguf"]
    assert list(names.chosen("a/b", listed, wanted)) == found


def test_the_hub_gives_a_plan_without_a_download_and_then_the_parts(tmp_path, monkeypatch):
    (folder := tmp_path / "repository" / "Q4_0").mkdir(parents=True)
    for part in PARTS:
        shutil.copy(part, folder / part.name.replace("qwen3", "qwen3-Q4_0"))
    with serving_as_the_hub({"main": folder.parent}, tmp_path, monkeypatch) as hub:
        assert "no GGUF file for 'Q2_K', only for Q4_0" in refusal(f"{REPO}:Q2_K")
        assert f"as in {REPO}:Q4_0" in refusal(REPO)
        assert len(inspect_model(load_settings(f"{REPO}:Q4_0")).description.layers) == 2
        assert hub.sent == []
        assert contents(f"{REPO}:Q4_0") == contents(WHOLE) and len(hub.sent) == 3
