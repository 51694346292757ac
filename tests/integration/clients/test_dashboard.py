"""The status page in headless Chromium. It runs against the real server, and what that cannot be
made to say is put into its answers on the way."""

import itertools
import json
import re
from dataclasses import asdict, replace

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from benchmarks.launch import served
from benchmarks.processes import descendants, frozen, titles
from serving.monitoring.members import Member
from tests.integration.clients.browser import (
    LAPTOP,
    PHONE,
    assert_seen,
    last_answer,
    opened,
    say,
    unlock,
)
from tests.integration.clients.conftest import KEY
from tests.integration.clients.scripted import Scripted

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def test_its_files_need_no_key_and_its_data_does(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=200) as stranger:
        html = stranger.get("/dashboard/", follow_redirects=True)
        assert html.url.path == "/dashboard"
        assert "default-src 'none'" in html.headers["content-security-policy"]
        files = re.findall(r'(?:src|href)="(.*?)"', html.text)
        assert {stranger.get(name).status_code for name in files} == {200}
        assert stranger.get("/dashboard/..%2Fdashboard.py").status_code == 404
        assert {stranger.get(path).status_code for path in ("/metrics", "/v1/pipeline")} == {401}


def test_the_root_leads_a_browser_to_it(page, url, model):
    page.goto(url)
    assert page.url == f"{url}/dashboard"
    assert_seen(page.get_by_label("API key"))
    assert httpx.post(url, json={"inputs": "a"}, trust_env=False).status_code == 401
    keyed = Scripted(model, api_key=KEY)
    for path in ("", "/"):
        assert keyed.get(path, prefix="/llm", follow_redirects=True).url.path == "/llm/dashboard"


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_no_key_shuts_the_form_out_and_the_focus_stays_in_view(page, url, screen):
    page.set_viewport_size(screen)
    page.goto(f"{url}/dashboard")
    note = page.locator("#key-note")
    for key, words in [
        ("k" * 100_000, "100,000 characters, and a key has at most 4,096"),
        ("a\x01b", "only ASCII"),
        ("k" * 4096, "refused that key"),
        ("ключ", "only ASCII"),
    ]:
        unlock(page, key)
        expect(note).to_contain_text(words)
        assert_seen(note)
    page.route("**/v1/pipeline", lambda route: route.fulfill(status=431))  # As a proxy may.
    unlock(page)
    expect(note).to_have_text("That key could not be checked: the server answered 431.")
    page.unroute("**/v1/pipeline")
    page.reload()
    expect(note).to_contain_text("needs its key")

    unlock(page)
    expect(page.locator("#state")).to_have_text("ready")
    assert_seen(page.locator(":focus"))
    while not page.locator("#temperature:focus").count():
        page.keyboard.press("Tab")
        assert_seen(page.locator(":focus"))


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
    expect(page.locator("#replica option")).to_contain_text(["silent"] * 2)
    page.unroute("**/v1/pipeline")
    expect(page.locator("#state")).to_have_text("recovering")
    states[:] = [state | {"replica": 0, "replicas": 1}] * 2  # It has restarted with one.
    expect(page.locator("#state")).to_have_text("ready")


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


LATENCY_CHART = """async (state) => {
  const { drawCharts } = await import("./dashboard/charts.js");
  const { History } = await import("./dashboard/history.js");
  const [history, clock, name] = [new History(), Date.now, "vllm:time_to_first_token_seconds"];
  let [requests, seconds] = [0, 0];
  for (let second = 0; second <= 240; second++) {
    Date.now = () => 1000 * second;
    if (second === 10 || second === 180) [requests, seconds] = [requests + 1, seconds + second / 100];
    history.addState(state);
    history.metrics.add({ [`${name}_count`]: requests, [`${name}_sum`]: seconds });
  }
  drawCharts(history, true);
  Date.now = clock;
  const part = (name) => document.querySelector(`#first-token .${name}`);
  return [part("curve").getAttribute("d"), part("value").textContent, part("note").textContent];
}"""  # noqa: E501


def test_a_latency_is_not_drawn_across_idle_time(page, url, http):
    page.goto(f"{url}/dashboard")
    path, value, note = page.evaluate(LATENCY_CHART, http.get("/v1/pipeline").json())
    strokes = [list(map(float, re.findall(r"[\d.]+", stroke))) for stroke in path.split("M")[1:]]
    assert len(strokes) == 2
    for stroke in strokes:
        assert max(stroke[::2]) - min(stroke[::2]) < 2 and len(set(stroke[1::2])) == 1
    assert (value, note) == ("1.8 s", "mean of 57 s ago")


def test_a_recovery_between_two_polls_is_shaded(page, url, http):
    state = http.get("/v1/pipeline").json()
    page.route("**/v1/pipeline", lambda route: route.fulfill(json=state))
    opened(page, url)
    shade = page.locator("#throughput .outages")
    expect(shade).to_have_attribute("d", "")
    state["recoveries"] += 1
    expect(shade).to_have_attribute("d", re.compile("M"))


def test_its_files_do_not_fill_the_log(model, caplog):
    caplog.set_level("INFO", "stagecoach")
    for path in ("/dashboard", "/dashboard/main.js", "/dashboard/none.js"):
        Scripted(model).get(path)
    logged = [said.getMessage().split()[1] for said in caplog.records if said.name == "stagecoach"]
    assert logged == ["/dashboard", "/dashboard/none.js"]


def test_every_stage_of_many_is_in_view(page, url, http):
    state = http.get("/v1/pipeline").json()
    state["stages"] = [state["stages"][1] | {"stage": number} for number in range(6)]
    page.route("**/v1/pipeline", lambda route: route.fulfill(json=state))
    page.set_viewport_size(LAPTOP)
    opened(page, url)
    expect(page.locator(".stage")).to_have_count(6)
    for card in page.locator(".stage").all():
        assert_seen(card)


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
    assert not re.findall(
        r"running|waiting|covers|Idle|recoveries|No stage", page.inner_text("main")
    )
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


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_members_are_listed_with_a_model_and_without(page, url, http, screen):
    sizes = {"cores": 8, "memory_bytes": 32 * 10**9, "bytes_per_s": 41e9}
    own = Member("desk", "10.0.0.1", "ready", "", True, {"Stagecoach": "0.1.0-abcdef12"}, **sizes)
    gone = Member(MARKUP, "10.0.0.2", "gone", f"it is {MARKUP}")
    holding = replace(own, layers=3, reason="its memory has no room for another layer")
    loss = {"address": own.address, "served": "no", "detail": f"61 GB of {MARKUP} is missing"}
    state = http.get("/v1/pipeline").json()
    state["cover"] |= {"losses": [loss], "copied_bytes": 10**9, "pending_bytes": 10**9}
    idle = {"state": "idle", "detail": "no model", "members": [asdict(own), asdict(gone)]}
    answer = {"status": 503, "json": idle}
    page.set_viewport_size(screen)
    page.route("**/v1/pipeline", lambda route: route.fulfill(**answer))
    page.goto(f"{url}/dashboard")
    expect(page.locator("#state")).to_have_text("idle")
    first, second = page.locator("#members li").all()
    for words in "desk head", "ready", "reads 41 GB/s", "32 GB of memory", "0.1.0-abcdef12":
        expect(first).to_contain_text(words)
    expect(second).to_contain_text(f"It is {MARKUP}")
    assert_seen(second)
    expect(page.get_by_label("Message")).to_be_hidden()

    answer = {"json": state | {"members": [asdict(holding), asdict(gone)]}}
    unlock(page)  # The server's own /metrics asks for it.
    expect(first).to_contain_text("Holds 3 layers: its memory has no room")
    expect(first).to_contain_text(f"Its loss would stop the model: {loss['detail']}")
    expect(page.locator("#cover")).to_contain_text("1 GB of 2 GB copied")
    expect(page.get_by_label("Message")).to_be_visible()
    assert not page.locator("#members img, #members b").count()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
