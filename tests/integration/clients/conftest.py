"""One real server of two stages for every test here, started as a user would start it."""

import os
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.launch import served
from tests.integration.clients import model as client_model
from tests.integration.clients.scripted import Scripted
from tests.support.needs import unavailable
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
CHROMIUM_FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip
PATIENCE_MS = 90_000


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


@pytest.fixture(scope="module")
def tab(url):
    """One for a whole file of tests, since each new one costs a process."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("there is no chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)
        tab = browser.new_page(reduced_motion="reduce")
        tab.set_default_timeout(PATIENCE_MS)
        yield tab
        browser.close()


@pytest.fixture
def page(tab, url):
    """No script may fail, break the page's policy or call another site."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda said: re.search("Policy|Trusted", said.text) and faults.append(said.text),
        "request": lambda sent: sent.url.startswith(f"{url}/") or faults.append(sent.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)
    yield tab
    if tab.url.startswith(url):
        tab.evaluate("sessionStorage.clear()")
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    tab.goto("about:blank")
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.unroute_all(behavior="ignoreErrors")
    assert not faults
