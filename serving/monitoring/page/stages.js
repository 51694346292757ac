// The pipeline: a card for each layer range, and the links between them.

import { byId, element, fill, setText } from "./dom.js";
import { bytes, count, number } from "./format.js";
import { rate } from "./history.js";

// Unless `isCurrent`, the replica is not answering, and nothing is known of its stages.
export function drawStages({ state, pipeline }, isCurrent) {
  const list = byId("stages");
  const fixed = state.stages.map(({ busy_s, link_bytes, progress, is_lost, ...rest }) => rest);
  const layers = Math.max(...fixed.map((stage) => stage.end_layer));
  fill(list, fixed, () =>
    fixed.flatMap((stage, position) => [...(position ? [link(stage)] : []), card(stage, layers)]),
  );
  list.querySelectorAll(".busy").forEach(({ children: [bar, label] }, position) => {
    const { progress, is_lost } = state.stages[position];
    const trouble = !isCurrent ? "no answer" : is_lost ? "lost" : "";
    const busy = Math.min(1, pipeline.latest(rate(`busy${position}`)));
    const share = progress ? progress.done / progress.total : busy;
    bar.closest(".stage").classList.toggle("lost", Boolean(trouble));
    bar.firstChild.style.width = `${trouble ? 0 : 100 * (share || 0)}%`;
    const use = isNaN(busy) ? "–" : `${Math.round(100 * busy)}% busy`;
    setText(label, trouble || (progress ? "loading" : use));
  });
  list.querySelectorAll(".flow").forEach((label, before) => {
    const flow = pipeline.latest(rate(`link${before + 1}`));
    setText(label, isNaN(flow) || !isCurrent ? "–" : `${bytes(flow)}/s`);
  });
  setText(byId("mirror"), `KV mirror: ${isCurrent ? coverage(state.kv_mirror) : "–"}`);
  const idle = state.idle_nodes.map(({ address, cpus, gpus }) =>
    `${address} (${gpus ? count(gpus, "GPU") : count(cpus, "CPU")})`);
  setText(byId("idle"), `Idle nodes: ${idle.join(", ")}`);
  byId("idle").hidden = !isCurrent || !idle.length;
}

function coverage({ is_on, detail, covered_tokens, running_tokens }) {
  if (!is_on) return detail ? `none, since ${detail}` : "–";
  return `covers ${number(covered_tokens)} of ${number(running_tokens)} running tokens`;
}

function link(stage) {
  const parts = [element("span", "", stage.link ?? ""), element("span", "arrow")];
  return element("li", "link quiet", ...parts, element("span", "flow"));
}

function card(stage, layers) {
  const { start_layer: start, end_layer: end } = stage;
  const range = end - start === 1 ? `layer ${start}` : `layers ${start}–${end - 1}`;
  const holds = [stage.has_embedding && "embedding", range, stage.has_lm_head && "head"];
  const title = element("h3", "", `Stage ${stage.stage}`);
  const ticks = Array.from({ length: layers }, (_, layer) =>
    element("span", start <= layer && layer < end ? "held" : ""),
  );
  return element(
    "li",
    "stage card",
    element("div", "heading", title, element("span", "holds", holds.filter(Boolean).join(" + "))),
    element("div", "layers", ...ticks),
    element("dl", "", ...facts(stage)),
    element("div", "busy", element("div", "bar", element("div")), element("span")),
  );
}

function facts(stage) {
  const device = stage.device === "cpu" ? `CPU, ${count(stage.threads, "thread")}` : stage.device_name;
  const [ranks, each] = stage.tp > 1 ? [`${stage.tp} × `, " a rank"] : ["", ""];
  const runs = stage.pids.length ? [`${ranks}${device},`, `pid ${stage.pids.join(", ")}`] : [ranks + device];
  // A line breaks between phrases, so that a number keeps its unit.
  const phrases = (texts) => texts.flatMap((text) => [" ", element("span", "", text)]).slice(1);
  return Object.entries({
    Node: [stage.address, `(${stage.node_id.slice(0, 8)})`],
    Device: runs,
    Memory: [`${bytes(stage.weight_bytes)} weights,`, `${bytes(stage.kv_bytes)} KV${each}`],
  }).flatMap(([name, texts]) => [element("dt", "", name), element("dd", "", ...phrases(texts))]);
}
