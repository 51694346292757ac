"""What a program written against the release relies on is still there. More may be added."""

import argparse
import dataclasses
import functools
import inspect
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import cluster
import serving
from cluster.config import load_settings
from serving.cli.arguments import parse
from serving.core.options import Options
from tests.integration.clients.scripted import Scripted

SAMPLES = Path(__file__).parents[1] / "support" / "released"
RELEASED = json.loads((SAMPLES / "surface.json").read_text())
PACKAGES = {"cluster": cluster, "serving": serving}

# Some attributes show only on an instance.
INSTANCES = {
    "ColumnParallelLinear": lambda kind: kind.from_shard(torch.ones(2, 2), torch.ones(2)),
    "RowParallelLinear": lambda kind: kind.from_shard(torch.ones(2, 2), torch.ones(2)),
    "PipelineSchedule": lambda kind: kind({"a": (0, 1)}, 1),
    "RequestError": lambda kind: kind("refused"),
}
# What a form of a setting means, where that is not the form itself.
MEANINGS = {
    "offsets": {'"-1,1"': [-1, 1]},
    "recompute": {'{"full": 2, "selective": ["attention"]}': {"full": 2, "selective": True}},
    "stages": {'"2"': 2},
    "layers": {'"1,3"': [1, 3], "4": [4]},
    "nodes": {'"a,b"': ["a", "b"]},
    "tp": {"2": [2], '"2,1"': [2, 1]},
    "port": {'"8123"': 8123},
    "client_timeout": {'"7.5"': 7.5},
}


def parameters_of(function):
    return {
        name: one.kind.description + ("" if one.default is one.empty else f" = {one.default!r}")
        for name, one in inspect.signature(function).parameters.items()
        if name != "self"
    }


def python_surface(name):
    package, name = name.split(".")
    thing = getattr(PACKAGES[package], name)
    if not inspect.isclass(thing):
        return {"calls": {"()": parameters_of(thing)}}
    ours = [kind for kind in thing.__mro__ if kind.__module__.split(".")[0] in PACKAGES]
    members = {member for kind in ours for member in vars(kind)}
    calls = {"()": parameters_of(thing)} if "__init__" in members else {}
    if name in INSTANCES:
        members |= set(dir(INSTANCES[name](thing))) - {*dir(torch.nn.Module()), *dir(Exception)}
    fields = [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    attributes = set(fields)
    for member in sorted(members):
        if member in ("__enter__", "__exit__"):
            attributes.add(member)
        elif not member.startswith("_") and inspect.isroutine(getattr(thing, member, None)):
            calls[member] = parameters_of(getattr(thing, member))
        elif not member.startswith("_"):
            attributes.add(member)
    bases = [kind.__name__ for kind in thing.__mro__[1:-1]]
    return {"bases": bases, "attributes": sorted(attributes), "calls": calls}


@functools.cache
def command_parsers():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        parse(["status"])
    [root, *_] = parse_args.call_args.args
    return next(action.choices for action in root._actions if isinstance(action.choices, dict))


def command_surface(command):
    positionals, flags = {}, {}
    for action in command_parsers()[command]._actions:
        if not action.option_strings:
            positionals[action.metavar] = "required" if action.required else "optional"
        takes = "values" if isinstance(action, argparse._AppendAction) else "value"
        flag = {"takes": "nothing" if action.nargs == 0 else takes}
        if action.required:
            flag["required"] = True
        if action.nargs != 0 and action.default is not None and action.dest != "api_key":
            flag["default"] = action.default
        if action.choices or "|" in (action.metavar or ""):
            flag["choices"] = list(action.choices or action.metavar.split("|"))
        flags |= dict.fromkeys(action.option_strings, flag)
    return {"positionals": positionals, "flags": flags}


def routes_of(app):
    """For each method and path, the fields of its body and those that it must have."""
    document, routes = app.openapi(), {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            body = content.get("application/json", {}).get("schema", {})
            if "$ref" in body:
                body = document["components"]["schemas"][body["$ref"].rpartition("/")[2]]
            routes[f"{method.upper()} {path}"] = {
                "fields": list(body.get("properties", {})),
                "required": body.get("required", []),
            }
    return routes


def metrics_of(server):
    return dict(re.findall(r"^# TYPE (\S+) (\S+)$", server.get("/metrics").text, re.MULTILINE))


def missing(released, today):
    return [item for item in released if item not in today]


def assert_takes_the_same_calls(released, today, where):
    assert not missing(released.items(), today.items()), where
    old, new = (
        [name for name, kind in parameters.items() if kind.startswith("positional")]
        for parameters in (released, today)
    )
    assert new[: len(old)] == old, where
    for name in missing(today, released):
        assert " = " in today[name] or today[name].startswith("variadic"), f"{where} needs {name}"


@pytest.fixture
def server():
    return Scripted(str(SAMPLES / "shards-v3"))


@pytest.mark.parametrize("package", RELEASED["__all__"])
def test_public_names_are_still_listed(package):
    assert not missing(RELEASED["__all__"][package], PACKAGES[package].__all__)


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_public_name_keeps_its_bases_members_and_parameters(name):
    released, today = RELEASED["python"][name], python_surface(name)
    for part in released:
        assert not missing(released[part], today[part]), part
    for call, parameters in released["calls"].items():
        assert_takes_the_same_calls(parameters, today["calls"][call], call)


def test_generate_takes_every_option():
    for name, value in RELEASED["generate_options"].items():
        assert getattr(Options.checked(**{name: value}), name) is not None


@pytest.mark.parametrize("key", RELEASED["settings"])
def test_a_setting_is_a_keyword_in_each_of_its_forms(key):
    for value in RELEASED["settings"][key]:
        parts = vars(load_settings("some/model", **{key: value})).values()
        [part] = (part for part in parts if key in type(part).model_fields)
        found = part.model_dump(mode="json", exclude_unset=True)[key]
        found = part.api_key.get_secret_value() if key == "api_key" else found
        assert found == MEANINGS.get(key, {}).get(json.dumps(value), value)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_positionals_flags_and_choices(command):
    released, today = RELEASED["commands"][command], command_surface(command)
    old, new = list(released["positionals"].items()), list(today["positionals"].items())
    assert new[: len(old)] == old
    assert all(need == "optional" for _, need in new[len(old) :])
    assert not missing(released["flags"], today["flags"])
    for name, flag in today["flags"].items():
        was = released["flags"].get(name, {})
        assert was.get("required") or not flag.get("required"), name
        assert not missing(was.get("choices", ()), flag.get("choices", ())), name
        assert all(flag.get(key) == was[key] for key in was.keys() & {"takes", "default"}), name


def test_the_package_runs_as_the_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serving", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("serving", run_name="__main__")
    assert not missing(RELEASED["commands"], capsys.readouterr().out.split())


def test_routes_keep_their_methods_and_body_fields(server):
    today = routes_of(server.app)
    assert not missing(RELEASED["routes"], today)
    for route, body in RELEASED["routes"].items():
        assert not missing(body["fields"], today[route]["fields"]), route
        assert not missing(today[route]["required"], body["required"]), route
    for path in RELEASED["unlisted_pages"]:
        assert server.get(path).status_code == 200, path


def test_the_pipeline_is_described_by_the_same_keys(server):
    assert not missing(RELEASED["pipeline_keys"], server.get("/v1/pipeline").json())


def test_metrics_keep_their_names_and_types(server):
    assert not missing(RELEASED["metrics"].items(), metrics_of(server).items())
