"""What a user does and sees on the status page."""

import contextlib

import psutil
from playwright.sync_api import expect

from benchmarks.processes import frozen
from tests.integration.clients.conftest import KEY

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 667}
_IS_CLEAR = """(it) => {
  const { x, y, width, height } = it.getBoundingClientRect();
  const onTop = document.elementFromPoint(x + width / 2, y + height / 2);
  return it.contains(onTop) && (it.matches("textarea") || it.scrollHeight <= it.clientHeight + 1);
}"""


def assert_seen(locator):
    """All of it is on the screen: not scrolled away, clipped or covered."""
    expect(locator).to_be_in_viewport(ratio=0.99)
    assert locator.evaluate(_IS_CLEAR)


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def say(page, text, max_tokens=12):
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def last_answer(page):
    expect(page.locator("#chat-note")).to_contain_text("token")
    return page.locator(".answer").last.text_content()


def opened(page, url):
    page.goto(f"{url}/dashboard")
    unlock(page)
    expect(page.locator("#state")).to_have_text("ready")
    return page.get_by_label("Message")


@contextlib.contextmanager
def stages_frozen(http):
    stages = http.get("/v1/pipeline").json()["stages"]
    with frozen([psutil.Process(stage["pids"][0]) for stage in stages]):
        yield
