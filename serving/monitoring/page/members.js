// The cluster's machines, and which of their losses the model would survive.

import { byId, element, fill, setText } from "./dom.js";
import { bytes, count } from "./format.js";

const WAITING = ["starting", "drained", "left"];
const LOSS = {
  fully: ["good", "Its loss would be survived"],
  degraded: ["warn", "Its loss would slow the model down"],
  no: ["bad", "Its loss would stop the model"],
};

// With no model there is no `cover`.
export function drawMembers({ members = [], cover }) {
  byId("members-card").hidden = !members.length;
  const losses = cover?.losses ?? [];
  const rows = members.map((member) => [member, losses.find(({ address }) => address === member.address)]);
  fill(byId("members"), rows, () => rows.map((row) => memberRow(...row)));
  setText(byId("cover"), cover ? coverage(cover) : "");
}

function coverage({ is_on, detail, copied_bytes, pending_bytes }) {
  if (pending_bytes) return `Cover: ${bytes(copied_bytes)} of ${bytes(copied_bytes + pending_bytes)} copied${detail && `; ${detail}`}`;
  return detail && `Cover: ${is_on ? "" : "off: "}${detail}`;
}

function memberRow(member, loss) {
  const { state, cores, gpus, bytes_per_s, memory_bytes, layers, reason, detail } = member;
  const facts = [
    member.address,
    gpus ? `${gpus} × ${member.gpu_name || "GPU"}` : cores && count(cores, "core"),
    bytes_per_s && `reads ${bytes(bytes_per_s)}/s`,
    memory_bytes && `${bytes(memory_bytes)} of memory`,
    member.versions.Stagecoach && `version ${member.versions.Stagecoach}`,
  ];
  const row = element(
    "li",
    "",
    element("h3", "", element("bdi", "", member.name), member.is_head ? element("span", "quiet", " head") : ""),
    toned(state === "ready" ? "good" : WAITING.includes(state) ? "warn" : "bad", "kind", state),
    element("p", "quiet", ...facts.filter(Boolean).flatMap((fact) => [" · ", element("span", "", fact)]).slice(1)),
  );
  if (detail) row.append(element("p", "", detail[0].toUpperCase() + detail.slice(1)));
  if (reason) row.append(element("p", "", `Holds ${layers ? count(layers, "layer") : "no layers"}: ${reason}`));
  if (loss) {
    const [tone, words] = LOSS[loss.served];
    row.append(element("p", "", toned(tone, "loss", words), loss.detail && `: ${loss.detail}`));
  }
  return row;
}

function toned(tone, className, text) {
  const made = element("span", className, text);
  made.dataset.tone = tone;
  return made;
}
