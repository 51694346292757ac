"""Settings from files and arguments."""

import pickle
from pathlib import Path

import pytest

from cluster.config import load_settings
from cluster.config.settings import FIELDS
from cluster.errors import ConfigError
from cluster.plan.nodes import read_nodes
from serving.cli.arguments import parse, settings_of

CONFIGS = Path(__file__).parents[2] / "configs"
TEXT = "model: a/b\nlayers: [3, 4]\nmax-model-len: 99\nserved_model_name: Ünï\n"


def load(tmp_path, content, **overrides):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(path, **overrides)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\n\n").rstrip().encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    settings = load(tmp_path, saved)
    assert settings == load(tmp_path, TEXT)
    assert (settings.split.layers, settings.model.max_model_len, settings.model.name) == (
        (3, 4),
        99,
        "Ünï",
    )


def test_flags_override_the_file_and_replace_its_whole_split(tmp_path):
    settings = load(tmp_path, TEXT, stages="3", port="9000", dtype=None)
    assert (settings.split.stage_count, settings.split.layers, settings.server.port) == (
        3,
        None,
        9000,
    )
    assert settings.model.max_model_len == 99


def test_the_key_comes_from_the_flag_then_the_variable_then_the_file(tmp_path, monkeypatch):
    def key(**flags):
        settings = load(tmp_path, "model: m\napi-key: in-file", **flags)
        secret = settings.server.api_key.get_secret_value()
        assert secret not in repr(settings) + settings.server.model_dump_json()
        return secret

    monkeypatch.setenv("STAGECOACH_API_KEY", "")
    assert (key(), parse(["status"]).api_key) == ("in-file", None)
    monkeypatch.setenv("STAGECOACH_API_KEY", "in-variable\n")
    assert (key(), key(api_key="in-flag")) == ("in-variable", "in-flag")
    for command in (["status"], ["drain", "a"], ["repartition"]):
        assert parse(command).api_key == "in-variable"
        assert parse([*command, "--api-key", "in-flag"]).api_key == "in-flag"


@pytest.mark.parametrize("key", ["4711", "a 4711", "é4711", "*4711", "!4711", "[4711]", "''"])
def test_a_bad_key_is_refused_but_not_shown(tmp_path, monkeypatch, key):
    monkeypatch.delenv("STAGECOACH_API_KEY", raising=False)
    with pytest.raises(ConfigError, match=r"api_key should|API key") as caught:
        load(tmp_path, f"model: m\napi_key: {key}")
    assert "4711" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("command", ["plan m", "generate m --prompt p", "status"])
def test_a_misplaced_or_bad_key_flag_is_not_shown(command, capsys):
    with pytest.raises(SystemExit):
        parse([*command.split(), "--api-key", "4711é"])
    error = capsys.readouterr().err
    assert "--api-key" in error and "4711" not in error


def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, recwarn):
    monkeypatch.delenv("STAGECOACH_API_KEY", raising=False)
    for flags in ("", "--host ::1", "--host localhost", "--host 0.0.0.0 --api-key k"):
        settings_of(parse(["serve", "m", *flags.split()]))
    assert not recwarn
    with pytest.warns(UserWarning, match="anyone who can reach :: port 8000"):
        settings_of(parse(["serve", "m", "--host", "::"]))


def test_a_folder_is_found_beside_the_file(tmp_path):
    (tmp_path / "weights").mkdir()
    assert load(tmp_path, "model: weights").model.model == str(tmp_path / "weights")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("model: m\nstagse: 2", "unknown key 'stagse' (did you mean 'stages'?)"),
        ("model: m\nrecompute: {ful: true}", "'recompute.ful' (did you mean 'full'?)"),
        ("stages: 2", "'model' is missing"),
        ("model: m\nstages: 0", "stages should be greater than or equal to 1"),
        ("model: m\nstages: yes", "stages should be a number"),
        ("model: m\nport: 70000", "port should be less than or equal to 65535"),
        ("model: m\nport: 1\nport: 2", "line 3: 'port' is set twice"),
        ("model: m\nlayers: [3, 0]", "layers.1 should be greater"),
        ("model: m\nlayers: []", "layers is empty"),
        ("model: m\nlayers: [3, 4]\nstages: 3", "stages gives 3 but layers gives 2"),
        ("model: m\ntp: [1, 2]\nstages: 3", "stages gives 3 but tp gives 2"),
        ("model: m\ntp: many", "tp should be a number above 0"),
        ("model: m\nlayers: [3, 4]\nchunks: 2", "give either layers or chunks"),
        ("model: m\nplacement: v\nchunks: 3", "placement v needs 2 chunks"),
        ("model: m\noffsets: [1, [2]]", "offsets should be a list"),
        ("model: m\nmodules: [{name: vision, layers: 2}]", "one of them 'language'"),
        ("model: m\nmodules: [{name: a}, {name: language}]", "'a' needs its number of layers"),
        ("model: m\nnode_wait: .inf", "node_wait should be a finite number"),
        ("model: [", "line 1"),
        ("model: m\nsta\u200bges: 2", r"unknown key 'sta\u200bges'"),
        ("model: m\ncors_origins: chat.example", "should be a scheme and a host"),
        ("- a list", "should hold 'key: value' lines"),
        ("", "should hold 'key: value' lines"),
        (b"model: \xff\xfe\xfa", "is not UTF-8 or UTF-16"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, content, words):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, content)
    assert words in str(caught.value) and "settings.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "\u3000", " \u200b"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_any_space_separates_as_a_plain_one_does(tmp_path, space, encoding):
    text = (
        "model: m \nstages: 2 # two\n \nnodes: [a, b]\ncors_origins:\n  - '*'\n"
        "recompute:\n  full: true\n  selective: 1\n"
    )
    assert load(tmp_path, text.replace(" ", space).encode(encoding)) == load(tmp_path, text)


@pytest.mark.parametrize(
    "name", ["a\u00a0b", "新しい\u3000モデル", "a/\u200bb", "'a:\u00a0b\u202f'"]
)
def test_an_odd_space_inside_a_value_is_kept(tmp_path, name):
    assert load(tmp_path, f"model: {name}\u200b").model.model == name.strip("'")


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_loads(path):
    assert load_settings(path).model.model


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("clusters/*.yaml")), ids=lambda p: p.name)
def test_every_shipped_cluster_loads(path):
    assert len(read_nodes(str(path))) > 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("nodes: []", "lists no nodes"),
        ("nodes: [{name: a}]", "'nodes.0.memory_gb' is missing"),
        ("nodes: [{name: a, memory_gb: 1, gpu: 1}]", "did you mean 'gpus'"),
        ("nodes: [{name: a, memory_gb: 1}, {name: a, memory_gb: 2}]", "two nodes named 'a'"),
    ],
)
def test_a_bad_cluster_file_is_explained(tmp_path, content, words):
    (path := tmp_path / "nodes.yaml").write_text(content)
    with pytest.raises(ConfigError, match=words):
        read_nodes(str(path))


def test_a_flag_that_gives_the_layers_replaces_every_cut_in_the_file():
    split = load_settings(CONFIGS / "v-placement.yaml", layers="15,15").split
    assert (split.layers, split.chunk_count, split.offsets) == ((15, 15), 1, None)
    split = load_settings(CONFIGS / "v-placement.yaml", stages=3).split
    assert (split.stage_count, split.placement, split.offsets) == (3, "v", None)


def test_each_key_is_in_exactly_one_part_and_the_pipelines_lack_the_api_key():
    settings = load_settings("m", api_key="s3cret", port=9000, stages=2)
    keys = [key for part in vars(settings).values() for key in type(part).model_fields]
    assert sorted(keys) == sorted(FIELDS)
    assert (settings.server.model_fields_set, settings.cache.model_fields_set) == (
        {"api_key", "port"},
        set(),
    )
    assert b"s3cret" in pickle.dumps(settings) and b"s3cret" not in pickle.dumps(settings.pipeline)
    changed = settings.updated(stages=3, tp=(2,), spares=0)
    assert (changed.split.stages, changed.split.tp, changed.cluster.spares) == (3, (2,), 0)
    assert (settings.split.stages, changed.server) == (2, settings.server)
