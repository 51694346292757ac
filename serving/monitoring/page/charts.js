// Throughput, latency and KV use over time. Time when the pipeline was not ready is shaded.

import { byId, element, setText } from "./dom.js";
import { duration, number, percent } from "./format.js";
import { KEPT_S, mean, now, rate } from "./history.js";

const SIZE = 100; // Of the drawing, which is stretched to fit.
const RECENT_S = 10;

// A latency is known only while tokens come. Its line breaks in between, and its last value stays.
const latency = (name) => ({
  points: ({ metrics }) => metrics.points(mean(name)),
  shown: (points) => points.findLast(([, value]) => Number.isFinite(value)),
  format: duration,
  note: (_, time) => (now() - time > RECENT_S ? `mean of ${ago(now() - time)}` : "latest mean"),
});

const ago = (seconds) => (seconds < 60 ? `${Math.round(seconds)} s ago` : `${number(seconds / 60)} min ago`);

const CHARTS = [
  {
    id: "throughput",
    title: "Throughput",
    points: ({ metrics }) => metrics.points(rate("vllm:generation_tokens_total")),
    format: (value) => `${number(value)} tokens/s`,
    note: ({ metrics }) =>
      `and ${number(metrics.latest(rate("vllm:prompt_tokens_total")) || 0)} prompt tokens/s`,
  },
  { id: "first-token", title: "Time to first token", ...latency("vllm:time_to_first_token_seconds") },
  { id: "between-tokens", title: "Time between tokens", ...latency("vllm:inter_token_latency_seconds") },
  {
    id: "kv",
    title: "KV use",
    points: ({ pipeline }) => pipeline.points((sample) => sample.kv),
    format: percent,
    note: ({ state }) =>
      `${number(state.kv_used_tokens)} of ${number(state.kv_cache_tokens)} tokens`,
  },
];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function frame({ id, title }) {
  const grid = [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("");
  const drawing = shape(
    "svg",
    { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    shape("path", { class: "grid", d: grid }),
    ...["outages", "area", "curve"].map((name) => shape("path", { class: name })),
  );
  const figure = element(
    "figure",
    "chart card",
    element("h2", "", title),
    element("p", "value"),
    element("p", "note quiet"),
    element("div", "axis", element("span"), element("span", "top")),
    drawing,
    element("div", "axis", element("span", "since"), element("span", "", "now")),
  );
  figure.id = id;
  return figure;
}

// The least round number that is not below `value`.
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return value > 0 ? power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= 0.999 * value) : 1;
}

// The stretches of `points` for which `wanted` holds without a break.
function stretches(points, wanted) {
  const found = [[]];
  for (const point of points) {
    if (wanted(point[1])) found.at(-1).push(point);
    else found.push([]);
  }
  return found.filter((stretch) => stretch.length);
}

export function drawCharts(history, isCurrent) {
  if (!byId("charts").firstChild) byId("charts").append(...CHARTS.map(frame));
  const end = now();
  const readiness = history.pipeline.points((sample) => sample.ready);
  const span = Math.min(KEPT_S, Math.max(30, 10 * Math.ceil((end - readiness[0][0]) / 10)));
  const x = (time) => Math.max(0, SIZE * (1 - (end - time) / span)).toFixed(2);
  const outages = stretches(readiness, (ready) => ready === false)
    .map((down) => `M${x(down[0][0] - 1)} 0H${x(down.at(-1)[0])}V${SIZE}H${x(down[0][0] - 1)}Z`);

  for (const chart of CHARTS) {
    const part = (name) => byId(chart.id).querySelector(`.${name}`);
    const points = chart.points(history).filter(([time]) => end - time <= span);
    const known = stretches(points, Number.isFinite);
    const [time, latest] = (chart.shown ? chart.shown(points) : points.at(-1)) ?? [];
    const values = known.flat().map(([, value]) => value);
    const top = ceiling(Math.max(0, ...values));
    const place = ([time, value]) => `${x(time)} ${(SIZE * (1 - value / top)).toFixed(2)}`;
    const curves = known.map((run) => `M${place(run[0])}L${run.map(place).join(" ")}`);
    const areas = known.map((run, index) => `${curves[index]}V${SIZE}H${x(run[0][0])}Z`);
    part("outages").setAttribute("d", outages.join(""));
    part("curve").setAttribute("d", curves.join(""));
    part("area").setAttribute("d", areas.join(""));
    setText(part("value"), isCurrent && Number.isFinite(latest) ? chart.format(latest) : "–");
    setText(part("note"), isCurrent ? chart.note(history, time) : "no data");
    setText(part("top"), chart.format(top));
    setText(part("since"), span % 60 ? `${span} s ago` : `${span / 60} min ago`);
  }
}
