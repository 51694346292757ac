"""One real server of two stages for every test here, started as a user would start it."""

import os

import httpx
import pytest

from benchmarks.launch import served
from tests.integration.clients import model as client_model

KEY = "test-key"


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
