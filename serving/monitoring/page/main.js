// Polls the server and keeps the page in step with it.

import { call, explain, hasKey, isKeyOnTrial, keepKey, keyFault, parseCounters, tryKey } from "./api.js";
import { drawCharts } from "./charts.js";
import { startChat } from "./chat.js";
import { byId, element, fill, setText } from "./dom.js";
import { count, number } from "./format.js";
import { History } from "./history.js";
import { drawMembers } from "./members.js";
import { drawStages } from "./stages.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const TRIES_PER_REPLICA = 3;
const NEEDS_KEY = "This server needs its key. The page keeps it until this tab is closed.";
const GOOD = ["ready", "recovered", "moved"];
const BAD = ["failed", "closed", "unreachable", "silent", "lost", "move_failed", "draft_lost"];

// Each poll reaches any one replica, so every replica has a history of its own.
const histories = [];
const historyOf = (replica) => (histories[replica] ??= new History());
const toneOf = (word) => (GOOD.includes(word) ? "good" : BAD.includes(word) ? "bad" : "warn");
const main = document.querySelector("main");

let problem = ""; // Why the last poll failed, if it did.
let idle = null; // The last answer, if it was that no model is being served.
let wantsFocus = false;

// `read` records one answer, and returns the replica that gave it.
async function untilChosenAnswers(path, read) {
  for (let tries = 1; ; tries++) {
    const replica = await read(await call(path, AbortSignal.timeout(TIMEOUT_MS)));
    const { state } = chosenHistory();
    if (replica === state.replica || tries >= TRIES_PER_REPLICA * state.replicas) return;
  }
}

async function poll() {
  try {
    await untilChosenAnswers("v1/pipeline", async (response) => {
      const state = await response.json();
      if (isKeyOnTrial()) keepKey();
      historyOf(state.replica).addState(state);
      // After a restart with fewer replicas, a chosen one might stay silent for ever.
      histories.forEach((old, replica) => old.state?.replicas > state.replicas && delete histories[replica]);
      return state.replica;
    });
    await untilChosenAnswers("metrics", async (response) => {
      const { replicas, values } = parseCounters(await response.text());
      replicas.forEach((replica) => historyOf(replica).metrics.add(values));
      return replicas.size === 1 ? [...replicas][0] : chosenHistory().state.replica;
    });
    problem = "";
    idle = null;
  } catch (error) {
    idle = error.answer?.state === "idle" ? error.answer : null;
    if (idle && isKeyOnTrial()) keepKey();
    if (idle) histories.length = 0;
    if (error.status === 401) return askForKey(hasKey() ? "The server refused that key." : NEEDS_KEY);
    if (isKeyOnTrial()) return askForKey(`That key could not be checked: ${explain(error)}.`);
    problem = `No news: ${explain(error)}.`;
  }
  draw();
  setTimeout(poll, POLL_MS);
}

function askForKey(why) {
  tryKey(null);
  showState("locked", "");
  main.hidden = true;
  byId("unlock").hidden = false;
  setText(byId("key-note"), why);
  byId("key").focus();
}

// On a small screen the message box is far below what the user has just unlocked.
function focusInView() {
  const { top, bottom } = byId("message").getBoundingClientRect();
  (top >= 0 && bottom <= innerHeight ? byId("message") : byId("pipeline-title")).focus();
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
  const chosen = histories[select.value] ? select.value : states[0].replica;
  const news = ({ replica, state }) => (problem || histories[replica].pipeline.silence ? "silent" : state);
  const labels = states.map((state) => [`Replica ${state.replica}: ${news(state)}`, state.replica]);
  fill(select, labels, () => labels.map((label) => new Option(...label)));
  select.value = chosen;
  select.hidden = states[0].replicas === 1;
  return histories[chosen];
}

function showHealth({ state, pipeline }) {
  const silence = `has not answered for ${Math.round(pipeline.silence)} s`;
  const busy = " It is lost, or busy: Serve hands each poll to the replica with the least work.";
  if (problem) showState("unreachable", problem);
  else if (!pipeline.silence) showState(state.state === "ready" && state.degraded ? "degraded" : state.state, state.detail);
  else showState("silent", `Replica ${state.replica} ${silence}.${state.replicas > 1 ? busy : ""}`);
}

function draw() {
  if (!byId("unlock").hidden || isKeyOnTrial()) return;
  main.classList.toggle("idle", Boolean(idle));
  if (idle) return drawIdle();
  if (!histories.some((history) => history.state)) {
    main.hidden = true;
    return problem && showState("unreachable", problem);
  }
  const history = chosenHistory();
  const { state } = history;
  const isCurrent = !problem && !history.pipeline.silence;
  main.hidden = false;
  document.title = `${state.model} · Stagecoach`;
  showHealth(history);
  setText(byId("model"), state.model);
  const load = `${count(state.requests_running, "request")} running, ${number(state.requests_waiting)} waiting`;
  setText(byId("load"), isCurrent ? `${load}, ${count(state.preemptions, "preemption")} so far` : "");
  const recoveries = count(state.recoveries, "recovery", "recoveries");
  setText(byId("counts"), isCurrent ? `${recoveries}, ${count(state.moves, "move")}` : "");
  byId("no-events").hidden = !isCurrent || state.events.length > 0;
  fill(byId("events"), state.events, (events) => events.map(eventRow).reverse());
  drawStages(history, isCurrent);
  drawMembers(isCurrent ? state : {});
  drawCharts(history, isCurrent);
  if (wantsFocus) focusInView();
  wantsFocus = false;
}

function drawIdle() {
  main.hidden = false;
  byId("replica").hidden = true;
  document.title = "Stagecoach";
  setText(byId("model"), "");
  showState(idle.state, idle.detail);
  drawMembers(idle);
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
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (keyFault(key)) return askForKey(keyFault(key));
  tryKey(key);
  showState("connecting", "");
  byId("unlock").hidden = true;
  wantsFocus = true;
  poll();
});
byId("replica").addEventListener("change", draw);
startChat();
poll();
setInterval(draw, 2 * POLL_MS); // Time passes on the charts while a poll hangs, too.
