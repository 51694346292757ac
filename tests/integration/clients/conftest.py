"""One real server of two stages for every test here, started as a user would start it."""

import os

import httpx
import pytest

from benchmarks.launch import served
from tests.integration.clients import model as client_model
from tests.integration.clients.scripted import Scripted
from tests.support.templates import CALLING

KEY = "test-key"
# What a model with the scripted server's template would write.
CALL = (
    "<tool_call>\n<function=weather>\n<parameter=zip>\n007\n</parameter>\n</function>\n</tool_call>"
)
ZIP = {
    "type": "object",
    "properties": {"zip": {"type": "string", "maxLength": 3}},
    "required": ["zip"],
}


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return client_model.save(tmp_path_factory.mktemp("clients"))


@pytest.fixture(scope="package")
def url(model):
    flags = "--stages=2", "--served-model-name=tiny", "--spares=0"
    with served(model, *flags, environment=os.environ | {"STAGECOACH_API_KEY": KEY}) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="package")
def http(url):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=url, headers=headers, timeout=200, trust_env=False) as client:
        yield client


@pytest.fixture(scope="package")
def scripted(model, tmp_path_factory):
    """The application alone, at its `url`, for answers that a random model would never give."""
    (template := tmp_path_factory.mktemp("template") / "xml.jinja").write_text(CALLING["qwen-xml"])
    server = Scripted(model, chat_template=str(template), api_key=KEY)
    with server.served() as server.url:
        yield server
