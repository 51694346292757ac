// The box to chat in. A model with no chat template continues the text instead.

import { call, events, explain } from "./api.js";
import { byId, setText } from "./dom.js";
import { count, duration } from "./format.js";
import { now } from "./history.js";
import { advice, lengthsIn, TOO_LONG } from "./refusals.js";
import { clearTranscript, keepChat, messages, startTranscript, Turn } from "./transcript.js";

const box = byId("message");

let plainModel = null; // One that turned out to have no chat template. A restart may bring another.
let running = null;
let current = null; // The turn that is being answered.

const hasTemplate = () => plainModel !== byId("model").textContent;

export function startChat() {
  box.value = startTranscript();
  byId("chat").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && box.value.trim()) send(box.value);
    box.focus();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat").requestSubmit();
  });
  byId("stop").addEventListener("click", () => {
    running?.abort();
    box.focus();
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    clearTranscript();
    byId("chat-note").textContent = byId("unsent").textContent = "";
    keepChat(box.value);
    box.focus();
  });
  addEventListener("pagehide", () => {
    running?.abort();
    if (current?.hasBegun) current.write("ending", "Stopped.");
    else if (current) takeBack(current);
    current = null;
    keepChat(box.value);
  });
}

// Stop has a place of its own, so that a double click on Send cannot reach it.
function setRunning(controller) {
  running = controller;
  byId("send").setAttribute("aria-disabled", Boolean(running));
  byId("stop").hidden = !running;
}

const promptOf = (text, history) =>
  hasTemplate() ? { messages: [...history, { role: "user", content: text }] } : { prompt: text };

async function ask(text, history, maxTokens) {
  const temperature = byId("temperature").value;
  const body = {
    ...promptOf(text, history),
    stream: true,
    stream_options: { include_usage: true },
    max_tokens: maxTokens,
    temperature: temperature === "" ? null : Number(temperature),
  };
  setText(byId("chat-title"), body.messages ? "Chat" : "Continue a text");
  box.placeholder = body.messages ? "Send a message" : "This model has no chat template";
  try {
    return await call(body.messages ? "v1/chat/completions" : "v1/completions", running.signal, body);
  } catch (error) {
    if (!body.messages || !error.message.includes("no chat template")) throw error;
    plainModel = byId("model").textContent;
    return ask(text, history, maxTokens);
  }
}

// If Max tokens does not fit, the answer gets the room that is left.
async function askWithinContext(text, history) {
  try {
    return [await ask(text, history, Number(byId("max-tokens").value)), "Cut off at Max tokens."];
  } catch (error) {
    if (error.code !== TOO_LONG || error.param !== "max_tokens") throw error;
    const { context, prompt } = lengthsIn(error);
    return [await ask(text, history, context - prompt), "Cut off at the end of the model's context."];
  }
}

async function answer(turn, history) {
  const start = now();
  const [response, cutOff] = await askWithinContext(turn.question, history);
  for await (const { choices: [choice], usage } of events(response)) {
    turn.write("reasoning", choice?.delta?.reasoning);
    turn.write("answer", choice?.delta?.content ?? choice?.text);
    if (choice?.finish_reason === "length") turn.write("ending", cutOff);
    if (usage) {
      byId("chat-note").textContent = `${count(usage.completion_tokens, "token")} in ${duration(now() - start)}`;
    }
  }
  if (!turn.hasBegun && !turn.text("ending")) turn.write("ending", "No text.");
}

// A question that got no answer returns to the box, so the transcript is what the model has seen.
function takeBack(turn) {
  if (!turn.isShown) return;
  turn.remove();
  box.value = [turn.question, box.value].filter(Boolean).join("\n");
}

async function fail(turn, history, error) {
  const { signal } = running;
  if (turn.hasBegun) {
    return signal.aborted ? turn.write("ending", "Stopped.") : turn.write("problem", `Cut off: ${explain(error)}`);
  }
  const hasHistory = hasTemplate() && history.length > 0;
  const why = await advice(error, turn.question, promptOf(turn.question, []), hasHistory, signal);
  if (!turn.isShown) return;
  takeBack(turn);
  byId("unsent").textContent = signal.aborted ? "Stopped." : `Not sent: ${why}`;
  if (byId("chat").contains(document.activeElement)) byId("chat").scrollIntoView({ block: "nearest" });
}

async function send(text) {
  const history = messages();
  const turn = (current = new Turn({ question: text }));
  box.value = byId("chat-note").textContent = byId("unsent").textContent = "";
  setRunning(new AbortController());
  turn.write("answer");
  byId("chat-card").scrollIntoView({ block: "nearest" });
  await answer(turn, history).catch((error) => current && fail(turn, history, error));
  current = null;
  keepChat(box.value);
  if (document.activeElement === byId("stop")) box.focus();
  setRunning(null);
}
