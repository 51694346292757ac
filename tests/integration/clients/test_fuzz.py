"""Requests that schemathesis makes from the server's own schema. None may be our fault."""

import os
from collections import Counter

import hypothesis
import pytest
import requests
import schemathesis
from hypothesis.configuration import set_hypothesis_home_dir
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

SEED = int(os.environ.get("FUZZ_SEED", 0))
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 25))  # For each route, valid and invalid.
TEXT = {"type": "string", "minLength": 1}
IDS = {"type": "array", "items": {"enum": [0, 65, 200, 256, 257, 299, 300]}, "minItems": 1}
OBJECT = {"type": "object", "properties": {"a": {"type": "integer"}}}
# For fields that the schema leaves open: in place of anything, and then as well as anything.
REQUIRED = {"prompt": {"anyOf": [TEXT, IDS, {"type": "array", "items": TEXT}]}, "content": TEXT}
LIKELY = {
    "tokens": IDS,
    "stop_token_ids": IDS,
    "logit_bias": {"enum": [{"65": 100}, {"257": -100, "299": 0.5}]},
    "response_format": {"const": {"type": "json_object"}},
    "guided_json": {"const": OBJECT},
    "tools": {"const": [{"type": "function", "function": {"name": "f", "parameters": OBJECT}}]},
    "tool_choice": {"enum": ["none", "auto", "required"]},
}


def objects_of(kinds, keys):
    """Lists of objects whose `type` is known, and whose other members may be anything."""
    members = {key: {"anyOf": [TEXT, {}]} for key in keys.split()} | {
        "type": {"enum": kinds.split()}
    }
    one = {"type": "object", "properties": members, "required": ["type"], "minProperties": 4}
    return {"type": "array", "items": one | {"additionalProperties": False}, "maxItems": 2}


BLOCKS = objects_of(
    "text image document thinking tool_use tool_result tool_addition search_result",
    "text source thinking id name input tool_use_id content tool",
)
ITEMS = objects_of(
    "message reasoning function_call custom_tool_call function_call_output additional_tools",
    "role content summary call_id name arguments input output tools",
)
PAGE = {"/dashboard": [], "/dashboard/{name}": [{"name": "name", "in": "path", "required": True}]}


def sharpened(document):
    """Left as it is, nearly every body would be refused for one field or another."""
    for schema in document["components"]["schemas"].values():
        if fields := schema.get("properties"):
            schema["maxProperties"] = len(schema.get("required", ())) + 3
            schema["additionalProperties"] = False
            for name, field in fields.items():
                either = {"anyOf": [LIKELY[name], field]} if name in LIKELY else field
                fields[name] = REQUIRED.get(name, either)
    schemas = document["components"]["schemas"]
    schemas["TokenizeBody"]["required"] = ["prompt"]
    schemas["Turn"]["properties"]["content"] = {"anyOf": [TEXT, BLOCKS]}
    schemas["ResponsesBody"]["properties"]["input"] = {"anyOf": [TEXT, ITEMS]}
    schemas["ResponsesBody"] |= {"required": ["input"], "maxProperties": 3}
    for path, parameters in PAGE.items():  # The schema leaves these out.
        parameters = [parameter | {"schema": TEXT} for parameter in parameters]
        document["paths"][path] = {"get": {"parameters": parameters, "responses": {}}}
    return document


def cap(body, name, most):
    """Only what would be accepted, and slow. A value past every limit stays."""
    value = body.get(name)
    if value is None or (type(value) is int and most < value <= 4096):
        body[name] = most


def made_harmless(path, body):
    if not isinstance(body, dict):
        return body
    body = dict(body)
    if path.endswith("/completions"):
        for name in {"max_tokens", "max_completion_tokens", "n"} & {"max_tokens", *body}:
            cap(body, name, 3)
    elif path in ("/v1/messages", "/v1/responses"):
        cap(body, name := "max_tokens" if path == "/v1/messages" else "max_output_tokens", 3)
        body[name] = 3 if type(body[name]) is int and body[name] > 3 else body[name]
    elif path in ("/", "/generate", "/generate_stream"):
        if isinstance(parameters := body.get("parameters") or {}, dict):
            body["parameters"] = parameters = dict(parameters)
            cap(parameters, "max_new_tokens", 3)
    elif path == "/v1/pipeline/repartition":
        body["stages"] = 99  # More than the model has layers.
    elif path == "/v1/pipeline/drain" and isinstance(body.get("node"), str):
        body["node"] = "absent" + body["node"]
    return body


def fuzz(operation, mode, url, session):
    statuses = Counter()

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def send(case):
        case.body = made_harmless(operation.path, case.body)
        response = case.call(base_url=url, session=session, timeout=200, allow_redirects=False)
        case.validate_response(response, checks=[not_a_server_error])
        # A stream, and the TGI dialect, report our faults under other statuses.
        assert b'"type":"server_error"' not in response.content, response.text
        assert b'"api_error"' not in response.content, response.text
        assert b"response.failed" not in response.content, response.text
        assert b'"error_type":"generation"' not in response.content, response.text
        statuses[response.status_code] += 1

    send()
    return statuses


@pytest.fixture
def session(http, tmp_path):
    set_hypothesis_home_dir(tmp_path)
    with requests.Session() as session:
        session.trust_env = False
        session.headers["Authorization"] = http.headers["Authorization"]
        yield session


def test_no_request_gets_a_server_error(url, http, session):
    before = http.get("/v1/pipeline").json()["moves"]
    schema = schemathesis.openapi.from_dict(sharpened(http.get("/openapi.json").json()))
    answered = set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        statuses = fuzz(operation, GenerationMode.POSITIVE, url, session)
        if operation.body:
            statuses += fuzz(operation, GenerationMode.NEGATIVE, url, session)
        print(operation.label, dict(statuses))
        assert 401 not in statuses
        answered |= {operation.path} if statuses[200] else set()
    generating = {"/v1/completions", "/v1/chat/completions", "/", "/generate", "/generate_stream"}
    generating |= {"/v1/messages", "/v1/messages/count_tokens", "/v1/responses"}
    assert generating | {"/tokenize", "/detokenize", "/metrics", "/dashboard"} <= answered
    after = http.get("/v1/pipeline").json()
    assert (after["state"], after["moves"]) == ("ready", before)
