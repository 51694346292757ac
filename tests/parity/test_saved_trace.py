"""A trace travels as data, and a model that is built from it lacks nothing."""

import pickle
from pathlib import Path

import msgspec
import pytest

from cluster.checkpoint.source import ModelSource
from cluster.model.hf import traced_model
from cluster.model.hf.traced_model import TracedModel
from cluster.runtime import saved_trace
from tests.support import tiny


def plain_state(value, path="", seen=None):
    """Every number, flag and string that the model's modules and our own objects hold."""
    seen = {} if seen is None else seen
    if isinstance(value, bool | int | float | str):
        yield path, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            # Hooks are numbered across all models, and `arguments` are those of the last step.
            if not str(key).endswith(("_hooks", "arguments")):
                yield from plain_state(item, f"{path}.{key}", seen)
    elif id(value) not in seen and hasattr(value, "__dict__"):
        seen[id(value)] = value
        yield from plain_state(vars(value), path, seen)


@pytest.mark.parametrize("family", ["llama", "mixtral", *tiny.MECHANISMS])
def test_a_model_built_from_a_trace_is_as_the_one_that_was_traced(tmp_path, monkeypatch, family):
    tiny.save_model(tmp_path, family)
    traced = TracedModel(tmp_path)
    monkeypatch.setattr(traced_model, "trace_model", None)
    built = saved_trace.load(
        saved_trace.save(traced)._replace(source=ModelSource.find(str(tmp_path)))
    )
    assert built.trace == traced.trace and built.describe("auto") == traced.describe("auto")
    found, expected = (dict(plain_state([one.model, one.attention])) for one in (built, traced))
    assert found == expected and len(found) > 100


def test_only_a_trace_of_the_same_libraries_is_read(tiny_model):
    saved = saved_trace.save(TracedModel(Path(tiny_model)))
    saved = saved._replace(source=ModelSource.find(str(tiny_model)))
    assert saved_trace.load(saved) and not saved_trace.load(saved._replace(versions="1 1"))
    with pytest.raises(msgspec.DecodeError):
        saved_trace.load(saved._replace(data=pickle.dumps(print)))
