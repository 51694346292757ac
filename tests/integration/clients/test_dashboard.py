"""The status page in headless Chromium. It runs against the real server, and what that cannot be
made to say is put into its answers on the way."""

import contextlib
import itertools
import json
import re
import shutil

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.launch import served
from benchmarks.processes import descendants, frozen, titles
from tests.integration.clients.conftest import KEY
from tests.integration.clients.scripted import Scripted
from tests.support.live import wait_until
from tests.support.needs import unavailable

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip
PATIENCE_MS = 90_000


@pytest.fixture(scope="module")
def tab(url):
    """One for every test, since each new one costs a process."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("there is no chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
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


def test_its_files_need_no_key_and_its_data_does(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=200) as stranger:
        html = stranger.get("/dashboard/", follow_redirects=True)
        assert html.url.path == "/dashboard"
        assert "default-src 'none'" in html.headers["content-security-policy"]
        files = re.findall(r'(?:src|href)="(.*?)"', html.text)
        assert {stranger.get(name).status_code for name in files} == {200}
        assert stranger.get("/dashboard/..%2Fdashboard.py").status_code == 404
        assert {stranger.get(path).status_code for path in ("/metrics", "/v1/pipeline")} == {401}


def test_it_asks_for_the_key_then_draws_the_pipeline_and_chats(page, url, http):
    page.goto(f"{url}/dashboard")
    unlock(page, "wrong")
    expect(page.locator("#key-note")).to_contain_text("refused")
    unlock(page)
    expect(page.locator("#state")).to_have_text("ready")
    stages = http.get("/v1/pipeline").json()["stages"]
    for card, stage in zip(page.locator(".stage").all(), stages, strict=True):
        assert card.locator(".held").count() == stage["end_layer"] - stage["start_layer"]
        assert stage["address"] in card.text_content()
        assert f"pid {stage['pids'][0]}" in card.text_content()

    messages = []
    for text in ("hello", "and then?"):
        say(page, text)
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "max_tokens": 12, "temperature": 0}
        right = http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
        assert last_answer(page) == right["content"] != ""
        messages.append(right)
    expect(page.locator("#first-token .value")).to_have_text(re.compile(r"[\d.]+ m?s"))
    expect(page.locator("#throughput .value")).to_have_text(re.compile(r"[\d.]+ tokens/s"))
    expect(page.locator(".busy").first).to_have_text(re.compile(r"\d+% busy"))
    assert page.locator("#between-tokens .curve").get_attribute("d")

    say(page, "a" * 5000)
    expect(page.locator(".problem").last).to_contain_text("Press Clear to start a new chat")
    expect(page.get_by_label("Message")).to_have_value("a" * 5000)


def test_under_a_prefix_names_and_output_stay_text(page, url, http, model):
    """Two replicas answer in turn, and their model has no chat template."""
    state = http.get("/v1/pipeline").json() | {"model": MARKUP, "replicas": 2}
    state["stages"][0] |= {"address": MARKUP, "device": "cuda", "device_name": MARKUP}
    lost = {"time": 1e9, "kind": "lost", "detail": MARKUP}
    troubled = {"state": "recovering", "detail": MARKUP, "events": [lost], "recoveries": 2}
    states = [state | {"replica": 0}, state | troubled | {"replica": 1}]
    local, asked = Scripted(model), []
    local.says(MARKUP)
    local.generator.tokenizer._inner.chat_template = None

    def answer(route):
        path = route.request.url.removeprefix(url)
        asked.append(path)
        if path == "/llm/v1/pipeline":
            states.reverse()
            return route.fulfill(json=states[1])
        body = route.request.post_data and json.loads(route.request.post_data)
        given = local.call(route.request.method, path.removeprefix("/llm"), json=body)
        headers = dict(given.headers)
        return route.fulfill(status=given.status_code, headers=headers, body=given.content)

    page.route("**/*", answer)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{url}/llm/dashboard")
    say(page, MARKUP, max_tokens=len(MARKUP))
    assert last_answer(page) == page.locator(".user").text_content() == MARKUP
    assert [path for path in asked if "completions" in path][-1] == "/llm/v1/completions"
    expect(page.locator("#state")).to_have_text("ready")
    page.get_by_label("Replica").select_option("1")
    expect(page.locator("#state")).to_have_text("recovering")
    expect(page.locator("#counts")).to_contain_text("2 recoveries")
    for part in ("#model", "#detail", "#events", "#stages"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.locator("b, img[src=x]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert all(path.startswith("/llm/") for path in asked)

    page.route("**/v1/pipeline", lambda route: route.abort())
    expect(page.locator("#state")).to_have_text("unreachable")
    page.unroute("**/v1/pipeline")
    expect(page.locator("#state")).to_have_text("recovering")


RATES = """async (scrapes) => {
  const { parseCounters } = await import("./dashboard/api.js");
  const { History, rate } = await import("./dashboard/history.js");
  const [{ metrics }, clock] = [new History(), Date.now];
  scrapes.forEach((text, index) => {
    Date.now = () => 2000 * index;
    metrics.add(parseCounters(text).values);
  });
  const points = metrics.points(rate("tokens_total"));
  Date.now = clock;
  return points.map(([, value]) => String(value));
}"""


def test_a_rate_outlives_a_falling_gauge_but_not_a_restart(page, url):
    labels = r'{model_name="a \"b\"} 9",replica="1"}'
    readings = (100, 5), (120, 2), (180, 0), (4, 1), (10, 1)
    scrapes = [f"tokens_total{labels} {a}.0\nrunning{labels} {b}.0\n" for a, b in readings]
    page.goto(f"{url}/dashboard")
    assert page.evaluate(RATES, scrapes) == ["NaN", "10", "20", "NaN", "3"]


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


def test_an_answer_gets_the_room_that_is_left_and_its_end_is_marked(page, url, model):
    (local := Scripted(model)).says("b" * 5000)

    def answer(route):
        given = local.post("/v1/chat/completions", json=route.request.post_data_json)
        route.fulfill(status=given.status_code, headers=dict(given.headers), body=given.content)

    page.route("**/completions", answer)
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
        expect(page.locator(".ending").last).to_have_text("Stopped.")
    expect(box).to_be_focused()
    expect(box).to_have_value("again")

    page.route("**/completions", lambda route: route.abort())
    say(page, "kept")
    expect(page.locator(".problem").last).to_have_text("Not sent: the server cannot be reached")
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
    for control in page.locator("#chat :is(button, input, textarea)").all():
        assert min(control.bounding_box()[side] for side in ("width", "height")) >= 44


CONTRAST = """(tone) => {
  const badge = document.getElementById("state");
  badge.dataset.tone = tone;
  const paint = document.createElement("canvas").getContext("2d");
  const style = getComputedStyle(badge);
  const colours = [getComputedStyle(document.body).backgroundColor, style.backgroundColor, style.color];
  const linear = (c) => (c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  const [, ...two] = colours.map((colour) => {
    paint.fillStyle = colour;
    paint.fillRect(0, 0, 1, 1);
    const [r, g, b] = Array.from(paint.getImageData(0, 0, 1, 1).data, linear);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  });
  return Math.max(...two) / Math.min(...two);
}"""  # noqa: E501


def test_trouble_shows_as_lost_cards_and_gaps_in_the_charts(page, url, http):
    state = http.get("/v1/pipeline").json()
    state["stages"][1]["is_lost"] = True
    state["idle_nodes"] = [{"address": "10.0.0.9", "cpus": 8, "gpus": 2}]
    state["kv_mirror"] |= {"covered_tokens": 64, "running_tokens": 70}
    page.route("**/v1/pipeline", lambda route: route.fulfill(json=state))
    opened(page, url)
    expect(page.locator(".lost .busy")).to_have_text(["lost"])
    expect(page.locator("#idle")).to_have_text("Idle nodes: 10.0.0.9 (2 GPUs)")
    expect(page.locator("#mirror")).to_have_text("KV mirror: covers 64 of 70 running tokens")
    for scheme, tone in itertools.product(("dark", "light"), ("good", "warn", "bad")):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(CONTRAST, tone) >= 4.5

    page.route("**/v1/pipeline", lambda route: route.abort())
    expect(page.locator("#detail")).to_have_text("No news: the server cannot be reached.")
    expect(page.locator(".lost .busy")).to_have_text(["no answer"] * 2)
    expect(page.locator(".chart .value")).to_have_text(["\u2013"] * 4)
    page.evaluate("() => { const usual = Date.now; Date.now = () => usual() + 14000; }")
    page.unroute("**/v1/pipeline")
    expect(page.locator(".lost")).to_have_count(0)
    assert page.locator("#kv .curve").get_attribute("d").count("M") >= 2


@pytest.mark.slow
def test_one_of_two_real_replicas_dies(tab, model):
    before = set(descendants())
    with served(model, "--replicas=2", "--spares=0") as port:
        tab.goto(f"http://127.0.0.1:{port}/dashboard")
        menu = tab.get_by_label("Replica")
        expect(menu.locator("option")).to_have_count(2)
        ours = titles(list(set(descendants()) - before))
        victim = psutil.Process(next(p for p, title in ours.items() if "ServeReplica" in title))
        # Frozen, the controller starts no successor until the page has shown the loss.
        with frozen([psutil.Process(p) for p, title in ours.items() if "ServeController" in title]):
            victim.kill()
            silent = menu.locator("option", has_text="silent")
            expect(silent).to_have_count(1)
            menu.select_option(silent.get_attribute("value"))
            expect(tab.locator("#state")).to_have_text("silent")
            expect(tab.locator(".lost .busy")).to_have_text(["no answer"])
            say(tab, "hello")
            assert last_answer(tab)
        expect(tab.locator("#state")).to_have_text("ready", timeout=300_000)
        expect(tab.locator("#events")).to_contain_text(f"(pid {victim.pid}) ended")
        expect(tab.locator(".lost")).to_have_count(0)
        tab.goto("about:blank")
