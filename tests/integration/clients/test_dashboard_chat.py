"""The status page's chat, in headless Chromium against the real server."""

import pytest
from playwright.sync_api import expect

from tests.integration.clients.browser import (
    LAPTOP,
    PHONE,
    assert_seen,
    last_answer,
    opened,
    say,
    stages_frozen,
    unlock,
)
from tests.integration.clients.scripted import Scripted
from tests.support.live import wait_until


def answer_with(page, local):
    def answer(route):
        given = local.post("/v1/chat/completions", json=route.request.post_data_json)
        route.fulfill(status=given.status_code, headers=dict(given.headers), body=given.content)

    page.route("**/completions", answer)


def test_an_answer_gets_the_room_that_is_left_and_its_end_is_marked(page, url, model):
    (local := Scripted(model)).says("b" * 5000)
    answer_with(page, local)
    opened(page, url)
    say(page, "a" * 4000)
    expect(page.locator(".ending").last).to_have_text("Cut off at Max tokens.")
    say(page, "Hi", max_tokens=256)
    expect(page.locator(".ending").last).to_contain_text("end of the model's context")
    assert last_answer(page) == "b" * 47


def test_send_stop_and_the_keyboard(page, url, http):
    box, stop = opened(page, url), page.get_by_role("button", name="Stop")
    expect(box).to_be_focused()
    say(page, "  ")
    expect(page.locator(".user")).to_have_count(0)
    with stages_frozen(http):
        box.fill("hello")
        page.get_by_role("button", name="Send").dblclick()
        expect(stop).to_be_visible()
        expect(box).to_be_focused()
    assert last_answer(page) and page.locator(".user").all_text_contents() == ["hello"]
    with stages_frozen(http):
        say(page, "again")
        stop.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("Stopped.")
    expect(box).to_be_focused()
    expect(box).to_have_value("again")

    page.route("**/completions", lambda route: route.abort())
    say(page, "kept")
    expect(page.get_by_role("alert")).to_have_text("Not sent: the server cannot be reached")
    expect(box).to_have_value("kept")


ENDLESS_ANSWER = """() => {
  const usual = window.fetch;
  const line = { choices: [{ delta: { content: "line\\n".repeat(9) } }] };
  const bytes = new TextEncoder().encode(`data: ${JSON.stringify(line)}\\n\\n`);
  const body = new ReadableStream({ start: (out) => (window.more = () => out.enqueue(bytes)) });
  window.fetch = (path, ...rest) => (path.endsWith("completions") ? new Response(body) : usual(path, ...rest));
}"""  # noqa: E501
NEWEST_IS_SHOWN = """() => {
  const { scrollHeight, scrollTop, clientHeight } = document.getElementById("transcript");
  return scrollHeight > 2 * clientHeight && scrollHeight - scrollTop - clientHeight < 2;
}"""


def test_on_a_phone_stop_and_the_newest_text_stay_in_view(page, url):
    page.set_viewport_size({"width": 390, "height": 660})
    box = opened(page, url)
    page.evaluate(ENDLESS_ANSWER)
    say(page, "go")
    for typed in ("", "a\nb\nc\nd"):
        page.evaluate("for (let i = 0; i < 6; i++) window.more()")
        box.fill(typed)
        wait_until(lambda: page.evaluate(NEWEST_IS_SHOWN))
        for part in ("#stop", "#transcript"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    for control in page.locator("#chat-card :is(button, input, textarea)").all():
        assert min(control.bounding_box()[side] for side in ("width", "height")) >= 44


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_refusal_is_in_view_once_with_a_remedy_that_works(page, url, http, screen):
    def tokens(text):
        body = {"messages": [{"role": "user", "content": text}]}
        return f"{http.post('/tokenize', json=body).json()['count']:,} tokens"

    page.set_viewport_size(screen)
    box, alert = opened(page, url), page.get_by_role("alert")
    say(page, "hello " * 100, max_tokens=2)
    last_answer(page)
    for text, remedy in [
        ("a " * 2500, "Shorten it."),
        ("a " * 50_000, "Shorten it."),  # The server does not count this one to its end.
        ("a " * 1800, "Press Clear, then send it as a new chat."),
    ]:
        say(page, text, max_tokens=2)
        expect(alert).to_contain_text(f"the message takes {tokens(text)}")
        expect(alert).to_contain_text(f"context holds 4,096. {remedy}")
        for part in (alert, box, page.locator("#send"), page.locator("#clear")):
            assert_seen(part)
        expect(box).to_have_value(text)
        assert page.locator("#transcript > *").count() == 2
    page.get_by_role("button", name="Clear").click()
    page.keyboard.press("Enter")
    expect(page.locator("#chat-note")).to_contain_text("token")
    expect(alert).to_be_hidden()
    assert_seen(page.locator(".assistant"))


def test_a_message_over_the_size_limit_is_told_its_size(page, url, model):
    answer_with(page, Scripted(model, max_body_bytes=2000))
    opened(page, url)
    say(page, "é" * 1500)
    said = "Not sent: the message is 3 kB, and the server takes 2 kB. Shorten it."
    expect(page.get_by_role("alert")).to_have_text(said)


def test_the_chat_grows_with_the_screen(page, url):
    opened(page, url)
    for width, height in [(1280, 800), (1920, 1200), (800, 1100), (375, 667), (667, 375)]:
        page.set_viewport_size({"width": width, "height": height})
        card = page.locator("#chat-card")
        card.scroll_into_view_if_needed()
        assert card.bounding_box()["height"] > 0.8 * height
        assert_seen(card)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_chat_outlives_a_reload_but_is_not_left_to_the_next_user(page, url):
    box, rows = opened(page, url), page.locator("#transcript > *")
    say(page, "secret")
    answer = last_answer(page)
    box.fill("half typed")
    page.reload()
    expect(box).to_have_value("half typed")
    assert_seen(page.locator(".user"))
    assert page.locator(".answer").text_content() == answer
    page.evaluate(ENDLESS_ANSWER)
    say(page, "go on")
    page.evaluate("window.more()")
    expect(page.locator(".answer").last).to_contain_text("line")
    page.reload()
    expect(page.locator(".ending").last).to_have_text("Stopped.")
    with page.expect_request("**/completions") as sent:
        say(page, "and?")
    history = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert history == ["secret", answer, "go on", "line\n" * 9, "and?"]
    assert page.evaluate("localStorage.length") == 0 and not page.context.cookies()

    def restore():  # A reopened tab gets its storage back, and loads as by this step.
        page.goto("about:blank")
        page.go_back()

    def return_much_later():
        page.evaluate("() => { const usual = Date.now; Date.now = () => usual() - 3600e3; }")
        page.reload()

    for leave in (restore, return_much_later):
        leave()
        expect(page.locator("#state")).to_have_text("locked")
        assert "secret" not in page.evaluate("JSON.stringify(sessionStorage)") + page.content()
        unlock(page)
        say(page, "secret")
        last_answer(page)
    page.get_by_role("button", name="Clear").click()
    assert "secret" not in page.evaluate("JSON.stringify(sessionStorage)")
    page.reload()
    expect(page.locator("#state")).to_have_text("ready")
    expect(rows).to_have_count(0)


def test_only_the_newest_turns_of_a_huge_chat_are_kept(page, url):
    events = 'data: {"choices": [{"delta": {"content": "%s"}}]}\n\ndata: [DONE]\n\n'
    page.route("**/completions", lambda route: route.fulfill(body=events % ("word " * 80_000)))
    opened(page, url)
    for question in "123":
        say(page, question)
        expect(page.locator("#stop")).to_be_hidden()
    assert page.evaluate("JSON.stringify(sessionStorage).length") < 1_000_000
    page.reload()
    expect(page.locator(".user")).to_have_text(["2", "3"])
    expect(page.locator(".gap")).to_have_text("Earlier turns were too long to keep.")
