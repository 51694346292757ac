// The box to chat in. A model with no chat template continues the text instead.

import { call, events } from "./api.js";
import { byId, element } from "./dom.js";
import { count, duration } from "./format.js";
import { now } from "./history.js";

let messages = [];
let hasTemplate = true;
let running = null;

export function startChat() {
  byId("chat").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) send(byId("message").value);
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    byId("transcript").replaceChildren();
    byId("chat-note").textContent = "";
  });
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

async function ask(text) {
  const temperature = byId("temperature").value;
  const options = {
    stream: true,
    stream_options: { include_usage: true },
    max_tokens: Number(byId("max-tokens").value),
    temperature: temperature === "" ? null : Number(temperature),
  };
  if (hasTemplate) {
    const body = { ...options, messages: [...messages, { role: "user", content: text }] };
    try {
      return await call("v1/chat/completions", running.signal, body);
    } catch (error) {
      if (!error.message.includes("no chat template")) throw error;
      hasTemplate = false;
      byId("chat-title").textContent = "Continue a text";
      byId("message").placeholder = "This model has no chat template";
    }
  }
  return call("v1/completions", running.signal, { ...options, prompt: text });
}

async function send(text) {
  const [transcript, conversation, start] = [byId("transcript"), messages, now()];
  const [reasoning, answer, problem] = ["reasoning", "answer", "problem"].map((name) =>
    element("div", name),
  );
  const reply = element("div", "assistant", reasoning, answer, problem);
  const write = (target, more) => {
    const following = transcript.scrollHeight - transcript.scrollTop < transcript.clientHeight + 30;
    if (more) target.append(more);
    if (following) transcript.scrollTop = transcript.scrollHeight;
  };
  transcript.append(element("div", "user", text), reply);
  transcript.scrollTop = transcript.scrollHeight;
  byId("message").value = byId("chat-note").textContent = "";
  setRunning(new AbortController());
  try {
    for await (const { choices: [choice], usage } of events(await ask(text))) {
      write(reasoning, choice?.delta?.reasoning);
      write(answer, choice?.delta?.content ?? choice?.text);
      if (usage) {
        const tokens = count(usage.completion_tokens, "token");
        byId("chat-note").textContent = `${tokens} in ${duration(now() - start)}`;
      }
    }
  } catch (error) {
    if (!running.signal.aborted) write(problem, error.message);
  }
  // Templates want the roles to alternate, so a question without an answer is left out.
  if (answer.textContent) {
    const said = { role: "assistant", content: answer.textContent };
    conversation.push({ role: "user", content: text }, said);
  } else if (!reply.textContent) {
    reasoning.append("No text.");
  }
  setRunning(null);
}
