"""Files that have a key of an earlier release open as if they lacked it."""

import pytest

from cluster import ConfigError
from cluster.config import load_settings
from serving.deploy import deployment


@pytest.mark.parametrize("value", ["auto", "on", "off", '"on"'])
def test_a_settings_file_with_share_head_opens(tmp_path, value):
    (path := tmp_path / "old.yaml").write_text(f"model: m\nshare_head: {value}\nstages: 2\n")
    assert load_settings(path) == load_settings("m", stages=2)


def test_a_serve_config_with_share_head_opens(monkeypatch):
    monkeypatch.setattr(deployment, "inspect_model", lambda _: None)
    monkeypatch.setattr(deployment, "application", lambda _, settings: settings)
    built = deployment.build_app({"model": "m", "share-head": "off", "stages": 2})
    assert built == load_settings("m", stages=2)


def test_a_program_that_asks_for_it_is_told():
    with pytest.raises(ConfigError, match="share_head"):
        load_settings("m", share_head="on")
