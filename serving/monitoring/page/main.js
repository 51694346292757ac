// Polls the server and keeps the page in step with it.

import { call, hasKey, parseCounters, setKey } from "./api.js";
import { drawCharts } from "./charts.js";
import { startChat } from "./chat.js";
import { byId, element, fill, setText } from "./dom.js";
import { count, number } from "./format.js";
import { History } from "./history.js";
import { drawStages } from "./stages.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const GOOD = ["ready", "recovered", "moved"];
const BAD = ["failed", "closed", "unreachable", "lost", "move_failed", "draft_lost"];

// Each poll reaches any one replica, so every replica has a history of its own.
const histories = [];
const historyOf = (replica) => (histories[replica] ??= new History());
const toneOf = (word) => (GOOD.includes(word) ? "good" : BAD.includes(word) ? "bad" : "warn");
const main = document.querySelector("main");

async function poll() {
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const state = await (await call("v1/pipeline", signal)).json();
    historyOf(state.replica).addState(state);
    const { replica, values } = parseCounters(await (await call("metrics", signal)).text());
    historyOf(replica).metrics.add(values);
    draw();
  } catch (error) {
    if (error.status === 401) return askForKey();
    showState("unreachable", `No news from the server: ${error.message}`);
    main.classList.add("stale");
  }
  setTimeout(poll, POLL_MS);
}

function askForKey() {
  showState("locked", "");
  main.hidden = true;
  byId("unlock").hidden = false;
  const note = "This server needs its key. The page keeps it until this tab is closed.";
  setText(byId("key-note"), hasKey() ? "The server refused that key." : note);
  byId("key").focus();
}

function showState(state, detail) {
  setText(byId("state"), state);
  setText(byId("detail"), detail);
  byId("detail").hidden = !detail;
  byId("state").dataset.tone = byId("detail").dataset.tone = toneOf(state);
}

function chosenHistory() {
  const select = byId("replica");
  const states = histories.map((history) => history.state).filter(Boolean);
  const chosen = select.value || states[0].replica;
  const labels = states.map(({ replica, state }) => [`Replica ${replica}: ${state}`, replica]);
  fill(select, labels, () => labels.map((label) => new Option(...label)));
  select.value = chosen;
  select.hidden = states[0].replicas === 1;
  return histories[chosen];
}

function draw() {
  const history = chosenHistory();
  const { state } = history;
  main.hidden = false;
  main.classList.remove("stale");
  document.title = `${state.model} · Stagecoach`;
  showState(state.state, state.detail);
  setText(byId("model"), state.model);
  const load = `${count(state.requests_running, "request")} running, ${number(state.requests_waiting)} waiting`;
  setText(byId("load"), `${load}, ${count(state.preemptions, "preemption")} so far`);
  const recoveries = count(state.recoveries, "recovery", "recoveries");
  setText(byId("counts"), `${recoveries}, ${count(state.moves, "move")}`);
  fill(byId("events"), state.events, (events) => events.map(eventRow).reverse());
  drawStages(history);
  drawCharts(history);
}

function eventRow({ time, kind, detail }) {
  const date = new Date(1000 * time);
  const today = date.toDateString() === new Date().toDateString();
  const row = element(
    "li",
    "",
    element("span", "kind", kind.replaceAll("_", " ")),
    element("time", "quiet", today ? date.toLocaleTimeString() : date.toLocaleString()),
    element("span", "", detail),
  );
  row.dataset.tone = toneOf(kind);
  return row;
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  byId("unlock").hidden = true;
  poll();
});
byId("replica").addEventListener("change", draw);
startChat();
poll();
