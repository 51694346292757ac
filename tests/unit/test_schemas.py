"""Schemas as pydantic and zod write them. Whatever is forced must fit the original."""

import enum
import json
import pathlib
import uuid
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.support.inline import inline_pipeline, post

HI = [{"role": "user", "content": "hi"}]
SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
Digit = pydantic.conint(ge=0, le=9)
Colour = enum.Enum("Colour", {"red": "red", "green": "green"})


def text(pattern=None, **more):
    return {"type": "string", "maxLength": 12} | ({"pattern": pattern} if pattern else {}) | more


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": SMALL} | more


@pytest.fixture
def answers(tiny_model):
    (pipeline := inline_pipeline(tiny_model)).reset()
    generator = pipeline.generator()
    # A random model would otherwise write one string for ever.
    closers = {str(generator.tokenizer.encode(mark, False)[0]): 4 for mark in '"}'}

    def ask(schema):
        fields = {"guided_json": schema, "n": 3, "seed": 0, "logit_bias": closers}
        status, reply = post(generator, "/v1/chat/completions", messages=HI, **fields)
        assert status == 200, reply
        finished = [
            c["message"]["content"] for c in reply["choices"] if c["finish_reason"] == "stop"
        ]
        assert finished
        return finished

    return ask


@pytest.mark.parametrize(
    "kind",
    [
        pydantic.UUID4, pathlib.Path, bytes, pydantic.SecretStr, pydantic.Base64Bytes,
        pydantic.IPvAnyAddress, dict[Colour, Digit], dict[uuid.UUID, Digit],
        set[Colour], dict[Literal["a", "b"], Digit],
        dict[pydantic.constr(min_length=2), Digit],
    ],
)  # fmt: skip
def test_pydantic_reads_what_its_own_schema_forces(answers, kind):
    model = pydantic.create_model("Answer", __config__={"extra": "forbid"}, value=(kind, ...))
    for answer in answers(model.model_json_schema()):
        assert model.model_validate_json(answer).model_fields_set == {"value"}


@pytest.mark.parametrize(
    "schema",
    [
        record({"type": "string"}, minProperties=1),
        record({"type": "string", "enum": ["a", "b"]}, required=["a", "b"]),
        record({"type": "string", "pattern": "^a{1,3}$"}, minProperties=1),
        record({"type": "string", "minLength": 2, "maxLength": 4}, minProperties=1),
        text("^[0-9a-z]+$", format="cuid2"),
        text(r"^(?!\.)(?!.*\.\.)[a.]{1,6}@b\.cc$", format="email"),
        text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
        text(r"^(?=.*[A-Z])(?=.*\d)[a-zA-Z\d]{2,4}$"),
        text(r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"),
        text(r"(?!^\d+$)^(?!.*b)[ab\d]{1,3}$"),
        {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 3},
        {"anyOf": [{"not": {}}, SMALL]},
        {"properties": {"format": SMALL, "not": SMALL}, "required": ["format", "not"],
         "type": "object", "additionalProperties": False},
        {"const": {"format": "uuid4", "propertyNames": {}}},
    ],
)  # fmt: skip
def test_an_answer_fits_the_schema_as_it_was_sent(answers, schema):
    for answer in answers(schema):
        jsonschema.validate(json.loads(answer), schema)
