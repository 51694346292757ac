"""Lists with `uniqueItems`, wherever they are in a schema, against the library `jsonschema`."""

import enum
import itertools
import json
import random
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from tests.support.callers import ALL, Model
from tests.support.grammars import Grammar

Colour = enum.Enum("Colour", {"red": "red", "green": "green"})
LETTERS = {"enum": ["a", "ab", 'é"']}
DAYS = {"enum": [1, 2]}


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True} | more


class Paint(pydantic.BaseModel):
    kind: Literal["paint"]
    colours: set[Colour]
    under: "Paint | None" = None


class Wash(pydantic.BaseModel):
    kind: Literal["wash"]
    days: frozenset[Annotated[int, pydantic.Field(ge=1, le=7)]] | None


class Job(pydantic.BaseModel):
    steps: list[Annotated[Paint | Wash, pydantic.Field(discriminator="kind")]]


@pytest.mark.parametrize(
    "schema",
    [
        set_of(LETTERS),
        set_of(LETTERS, minItems=2, maxItems=2),
        set_of({"enum": [1, 1.0, 12, True, None, [1], "a", "a"]}, minItems=1),
        set_of({"type": "string", "enum": ["a", "ab", 1], "maxLength": 1}),
        set_of({"anyOf": [{"const": "a"}, {"type": ["boolean", "null"]}]}),
        set_of({"type": "integer", "exclusiveMinimum": 1, "maximum": 12}),
        set_of({"$ref": "#/$defs/a"}) | {"$defs": {"a": LETTERS}},
        set_of({"type": "string"}, maxItems=1),
        set_of({"type": "string"}, uniqueItems=False),
    ],
)
def test_a_set_allows_its_members_in_any_order_and_none_twice(schema):
    grammar, validator = Grammar(schema), Draft202012Validator(schema)
    for length in range(4):
        for value in itertools.product(["a", "ab", 'é"', 1, 12, True, None, [1]], repeat=length):
            assert grammar.allows(list(value)) == validator.is_valid(list(value)), value


def random_schema(draw, depth):
    """And a function that makes values which often fit it."""
    kind = draw.choice(
        ["object", "object", "list", "tuple", "anyOf"] if depth else ["set", "plain"]
    )
    if kind == "set":
        return set_of(LETTERS), lambda: draw.choices(LETTERS["enum"], k=draw.randrange(3))
    if kind == "plain":
        return {"type": ["integer", "string"]}, lambda: draw.choice([1, 23, "a", "a", None])
    parts, makers = zip(*(random_schema(draw, draw.randrange(depth)) for _ in "abc"), strict=True)
    if kind == "anyOf":
        return {"anyOf": list(parts)}, lambda: draw.choice(makers)()
    if kind == "object":
        schema = {"type": "object", "properties": {"a": parts[0], "ab": parts[1]}}
        schema["required"] = draw.sample(["a", "ab"], draw.randrange(3))
        schema["additionalProperties"] = draw.choice([False, parts[2]])
        members = list(zip(["a", "ab", "c"], makers, strict=True))
        return schema, lambda: {name: make() for name, make in members if draw.random() < 0.7}
    counts = draw.choice([{}, {"minItems": 1}, {"minItems": 2, "maxItems": 3}, {"maxItems": 1}])
    if kind == "list":
        schema = {"type": "array", "items": parts[0]} | counts
        return schema, lambda: [makers[0]() for _ in range(draw.randrange(5))]
    schema = {"type": "array", "prefixItems": list(parts[:2]), "items": parts[2]} | counts
    return schema, lambda: [makers[min(at, 2)]() for at in range(draw.randrange(5))]


def test_sets_within_any_objects_and_lists():
    draw, verdicts = random.Random(0), []
    for _ in range(60):
        schema, make = random_schema(draw, 3)
        grammar, validator = Grammar(schema), Draft202012Validator(schema)
        assert not grammar.error
        for value in (make() for _ in range(20)):
            verdicts.append(validator.is_valid(value))
            assert grammar.allows(value) == verdicts[-1], (schema, value)
        for text in filter(None, (grammar.sample(draw) for _ in range(3))):
            validator.validate(json.loads(text))
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


def test_pydantic_s_sets_in_a_recursive_union_with_a_discriminator():
    grammar = Grammar(Job.model_json_schema())

    def job(colours, days):
        paint = {"kind": "paint", "colours": [], "under": {"kind": "paint", "colours": colours}}
        return {"steps": [paint, {"kind": "wash", "days": days}]}

    assert grammar.allows(job(["green", "red"], [7, 1])) and grammar.allows(job([], None))
    assert not grammar.allows(job(["red", "red"], None)) and not grammar.allows(job([], [1, 1]))


def test_zod_s_references_into_the_schema_itself():
    named = {"a": set_of(LETTERS), "b": {"$ref": "#/properties/a/items"}}
    grammar = Grammar({"type": "object", "properties": named | {"c": {"$ref": "#/properties/a"}}})
    assert grammar.allows({"a": ["a"], "b": "ab", "c": ["ab", "a"]})
    assert not grammar.allows({"b": "c"}) and not grammar.allows({"c": ["a", "a"]})


def test_the_grammar_grows_with_the_members_and_not_with_their_orders():
    members = list(map(str, range(64)))
    grammar = Grammar(set_of({"enum": members}))
    assert len(grammar.source) < 200 * len(members)
    assert grammar.allows(members[::-1]) and not grammar.allows([*members[:-1], "0"])
    whole = Grammar(set_of({"enum": members}, minItems=64))
    assert whole.allows(members) and not whole.allows(members[1:])


@pytest.mark.parametrize(
    "schema",
    [
        set_of({"type": "string"}),
        set_of({"enum": list(map(str, range(65)))}),
        set_of({"enum": ["0"]}, prefixItems=[{}]),
        {"allOf": [set_of({"enum": ["0"]}), {"minItems": 1}]},
    ],
)
def test_any_other_is_refused_by_name_unless_it_is_not_strict(schema):
    assert 'Unimplemented keys: ["uniqueItems"]' in Grammar(schema).error
    assert Grammar(schema, strict=False).allows(["0"])


def test_a_long_integer_keeps_its_digits():
    schema = {"type": "object", "properties": {"id": {"enum": [number := 1234567890123456789, 1]}}}
    grammar = Grammar(schema)
    assert grammar.allows({"id": number}) and not grammar.allows({"id": int(float(number))})


@pytest.mark.parametrize("name", ALL)
def test_a_set_and_a_look_ahead_in_a_tool_s_arguments_in_every_format(name, tmp_path):
    model = Model(ALL[name], tmp_path, True)
    listed = {"city": {"type": "string", "pattern": "^(?!x)(?!.*y).+$"}, "days": set_of(DAYS)}
    function = {"name": "f", "parameters": {"properties": listed}, "strict": True}
    asked = {"tools": [{"type": "function", "function": function}]}
    good = [{"city": "Rome"}] + [{"days": [2, 1]}] * (not getattr(model.form.syntax, "item", ""))
    for arguments in good:
        calls = [("f", arguments)]
        assert model.answer(model.written(calls), **asked) == ("", "", calls)
    for arguments in {"city": "xi"}, {"city": "Troy"}, {"days": [1, 1]}:
        assert not model.answer(model.written([("f", arguments)]), **asked)
