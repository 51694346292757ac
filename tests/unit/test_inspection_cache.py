"""A model is inspected once, and again whenever that could give another answer."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest

from cluster.config import load_settings
from cluster.disk import caches
from cluster.runtime.model_info import inspect_model
from tests.support.damage import damage


@pytest.fixture
def model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny_model, tmp_path / "model")


def described(model, **given):
    return inspect_model(load_settings(model, **given)).description


def test_a_second_inspection_imports_no_torch(model):
    expected = described(model)
    code = (
        "import sys\n"
        "from cluster.config import load_settings\n"
        "from cluster.runtime.model_info import inspect_model\n"
        f"print(inspect_model(load_settings({str(model)!r}, stages=2)).description)\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{expected}\n"


def test_another_config_or_setting_is_inspected_anew(model):
    assert not described(model).is_quantized and described(model, quantize="int8").is_quantized
    assert described(model, dtype="float32").bytes_per_parameter == 4
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert len(described(model).layers) == 3


@pytest.mark.parametrize("seed", range(2))
def test_a_damaged_entry_is_replaced(model, tmp_path, seed):
    expected = described(model)
    [entry] = (tmp_path / "cache/stagecoach/models").iterdir()
    damage(entry, seed)
    damaged = entry.read_bytes()
    assert described(model) == expected and entry.read_bytes() != damaged


def test_an_entry_is_read_as_data_and_never_run(model, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    expected = described(model)
    [entry] = (tmp_path / "cache/stagecoach/models").iterdir()
    caches.write(entry, pickle.dumps(MakesFolder()))
    assert described(model) == expected and not (tmp_path / "ran").exists()
