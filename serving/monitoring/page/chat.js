// The box to chat in. A model with no chat template continues the text instead.

import { call, events, explain } from "./api.js";
import { byId, element } from "./dom.js";
import { count, duration } from "./format.js";
import { now } from "./history.js";

const TOO_LONG = "context_length_exceeded";

let messages = [];
let hasTemplate = true;
let running = null;
let following = true; // Whether the transcript is scrolled to its end, and so should stay there.

export const focusChat = () => byId("message").focus({ preventScroll: true });

function follow() {
  if (following) byId("transcript").scrollTop = byId("transcript").scrollHeight;
}

export function startChat() {
  const transcript = byId("transcript");
  byId("chat").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && byId("message").value.trim()) send(byId("message").value);
    focusChat();
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat").requestSubmit();
  });
  byId("stop").addEventListener("click", () => {
    running?.abort();
    focusChat();
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    transcript.replaceChildren();
    byId("chat-note").textContent = "";
    focusChat();
  });
  let lastTop = 0;
  transcript.addEventListener("scroll", () => {
    const { scrollHeight, scrollTop, clientHeight } = transcript;
    if (scrollHeight - scrollTop < clientHeight + 30) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  });
  new ResizeObserver(follow).observe(transcript); // It shrinks as the message box grows.
}

// Stop has a place of its own, so that a double click on Send cannot reach it.
function setRunning(controller) {
  running = controller;
  byId("send").setAttribute("aria-disabled", Boolean(running));
  byId("stop").hidden = !running;
}

async function ask(text, maxTokens) {
  const temperature = byId("temperature").value;
  const options = {
    stream: true,
    stream_options: { include_usage: true },
    max_tokens: maxTokens,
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

// If Max tokens does not fit, the answer gets the room that is left.
async function askWithinContext(text) {
  try {
    return [await ask(text, Number(byId("max-tokens").value)), "Cut off at Max tokens."];
  } catch (error) {
    if (error.code !== TOO_LONG || error.param !== "max_tokens") throw error;
    const [, context, prompt] = error.message.match(/(\d+) tokens.*?(\d+) in the prompt/);
    return [await ask(text, context - prompt), "Cut off at the end of the model's context."];
  }
}

function advice(error) {
  if (error.code !== TOO_LONG) return `Not sent: ${explain(error)}`;
  const remedy = messages.length ? "Press Clear to start a new chat" : "Shorten the message";
  return `Not sent: it does not fit the model's context. ${remedy}.`;
}

async function send(text) {
  const [transcript, conversation, start] = [byId("transcript"), messages, now()];
  const parts = ["reasoning", "answer", "ending quiet", "problem"].map((name) => element("div", name));
  const [reasoning, answer, ending, problem] = parts;
  const [question, reply] = [element("div", "user", text), element("div", "assistant", ...parts)];
  const write = (target, more) => {
    if (more) target.append(more);
    follow();
  };
  following = true;
  write(transcript, question);
  write(transcript, reply);
  byId("send").scrollIntoView({ block: "nearest" });
  byId("message").value = byId("chat-note").textContent = "";
  setRunning(new AbortController());
  let failure = null;
  try {
    const [response, cutOff] = await askWithinContext(text);
    for await (const { choices: [choice], usage } of events(response)) {
      write(reasoning, choice?.delta?.reasoning);
      write(answer, choice?.delta?.content ?? choice?.text);
      if (choice?.finish_reason === "length") write(ending, cutOff);
      if (usage) {
        const tokens = count(usage.completion_tokens, "token");
        byId("chat-note").textContent = `${tokens} in ${duration(now() - start)}`;
      }
    }
  } catch (error) {
    failure = error;
  }
  const hasBegun = Boolean(reasoning.textContent || answer.textContent);
  if (running.signal.aborted) write(ending, "Stopped.");
  else if (failure) write(problem, hasBegun ? `Cut off: ${explain(failure)}` : advice(failure));
  if (failure && !hasBegun && question.isConnected) {
    question.remove();
    byId("message").value = [text, byId("message").value].filter(Boolean).join("\n");
  } else {
    conversation.push({ role: "user", content: text });
    conversation.push({ role: "assistant", content: answer.textContent });
    if (!reply.textContent) write(ending, "No text.");
  }
  if (document.activeElement === byId("stop")) focusChat();
  setRunning(null);
}
