// The turns of the chat: on the screen, and kept for a reload.

import { byId, element } from "./dom.js";
import { keep, kept } from "./kept.js";

const MOST_KEPT_CHARACTERS = 1_000_000; // Browsers store about five times that.
const STYLES = { reasoning: "reasoning", answer: "answer", ending: "ending quiet", problem: "problem" };

const view = byId("transcript");
let turns = [];
let hasGap = false; // Whether turns before these were too many to keep.
let following = true; // Whether the view is scrolled to its end, and so should stay there.

function follow() {
  if (following) view.scrollTop = view.scrollHeight;
}

// A question and its reply, which has a part for each of STYLES.
export class Turn {
  constructor({ question, ...written }) {
    const parts = Object.entries(STYLES).map(([name, style]) => [name, element("div", style, written[name] ?? "")]);
    this.question = question;
    this.parts = Object.fromEntries(parts);
    this.rows = [element("div", "user", question), element("div", "assistant", ...Object.values(this.parts))];
    turns.push(this);
    view.append(...this.rows);
    following = true;
  }

  text(part) {
    return this.parts[part].textContent;
  }

  write(part, more) {
    if (more) this.parts[part].append(more);
    follow();
  }

  get hasBegun() {
    return Boolean(this.text("reasoning") || this.text("answer"));
  }

  get isShown() {
    return turns.includes(this);
  }

  remove() {
    turns = turns.filter((turn) => turn !== this);
    this.rows.forEach((row) => row.remove());
  }

  toJSON() {
    const written = Object.keys(STYLES).map((name) => [name, this.text(name)]);
    return { question: this.question, ...Object.fromEntries(written) };
  }
}

export const messages = () =>
  turns.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.text("answer") },
  ]);

// Keeps what is being typed, and as many of the newest turns as fit beside it.
export function keepChat(draft) {
  let room = MOST_KEPT_CHARACTERS;
  const fits = (thing) => (room -= JSON.stringify(thing).length) >= 0;
  if (!fits(draft)) [draft, room] = ["", MOST_KEPT_CHARACTERS];
  const first = turns.findLastIndex((turn) => !fits(turn)) + 1;
  keep("chat", { draft, turns: turns.slice(first), hasGap: hasGap || first > 0 });
}

export function clearTranscript() {
  [turns, hasGap] = [[], false];
  view.replaceChildren();
}

// Returns what was being typed before the reload.
export function startTranscript() {
  const chat = kept("chat") ?? { draft: "", turns: [], hasGap: false };
  hasGap = chat.hasGap;
  if (hasGap) view.append(element("div", "gap quiet", "Earlier turns were too long to keep."));
  chat.turns.forEach((turn) => new Turn(turn));
  let lastTop = 0;
  view.addEventListener("scroll", () => {
    const { scrollHeight, scrollTop, clientHeight } = view;
    if (scrollHeight - scrollTop < clientHeight + 30) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  });
  new ResizeObserver(follow).observe(view); // It shrinks as the message box grows.
  return chat.draft;
}
