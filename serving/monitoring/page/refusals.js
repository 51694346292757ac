// Why a message was not sent, and what would get it through.

import { call, explain } from "./api.js";
import { bytes, count, number } from "./format.js";

export const TOO_LONG = "context_length_exceeded";

// The figures in a refusal for length. The server stops counting a prompt that is far too long.
export function lengthsIn({ message }) {
  const [, context] = message.match(/(\d+) tokens/);
  return { context: Number(context), prompt: Number(message.match(/(\d+) in the prompt/)?.[1]) };
}

// `alone` is the prompt that the message would make in a new chat, as /tokenize takes it.
export async function advice(error, text, alone, hasHistory, signal) {
  if (error.status === 413) return tooLarge(error, text, hasHistory);
  if (error.code !== TOO_LONG) return explain(error);
  const { context, prompt } = lengthsIn(error);
  const limit = `the model's context holds ${number(context)}`;
  let own;
  try {
    own = (await (await call("tokenize", signal, alone)).json()).count;
  } catch {
    return explain(error);
  }
  if (own >= context || !hasHistory) return `the message takes ${count(own, "token")}, and ${limit}. Shorten it.`;
  const total = prompt ? count(prompt, "token") : "too many";
  const sizes = `the message takes ${count(own, "token")}, which with this chat makes ${total}`;
  return `${sizes}, and ${limit}. Press Clear, then send it as a new chat.`;
}

function tooLarge(error, text, hasHistory) {
  const most = Number(error.message.match(/(\d+) bytes/)?.[1]); // A proxy names no limit.
  const size = new Blob([JSON.stringify(text)]).size;
  const limit = most ? `the server takes ${bytes(most)}` : "the server takes less";
  if (hasHistory && size < most) return `with this chat it is too large, since ${limit}. Press Clear, then send it.`;
  return `the message is ${bytes(size)}, and ${limit}. Shorten it.`;
}
