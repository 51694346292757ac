// Calls to the server, with the API key if one has been given.

import { count, number } from "./format.js";
import { keep, kept } from "./kept.js";

const MOST_KEY_CHARACTERS = 4096; // Well within what servers and proxies take in a header.

export class Refusal extends Error {
  constructor(status, { message = `the server answered ${status}`, code, param } = {}) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

// Why no server could have this key, if so. With such a key, every request might fail.
export function keyFault(text) {
  if (text.length > MOST_KEY_CHARACTERS) {
    return `That has ${count(text.length, "character")}, and a key has at most ${number(MOST_KEY_CHARACTERS)}.`;
  }
  return /^[!-~]+$/.test(text) ? "" : "A key has only ASCII letters, digits and marks, with no spaces.";
}

let key = kept("key");

export const hasKey = () => key !== null;
export const isKeyOnTrial = () => key !== kept("key");
export const keepKey = () => keep("key", key);

// A key outlives a reload only after `keepKey`, so that a bad one cannot shut the page out.
export function tryKey(text) {
  key = text;
  keep("key", null);
}

export async function call(path, signal, body) {
  const headers = hasKey() ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const method = body ? "POST" : "GET";
  const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(path, options);
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw Object.assign(new Refusal(response.status, answer?.error ?? undefined), { answer });
}

// Browsers report a network failure as a TypeError, each in its own words.
export function explain(error) {
  if (error.name === "TimeoutError") return "the server did not answer in time";
  return error instanceof TypeError ? "the server cannot be reached" : error.message;
}

// The JSON of each server-sent event.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((text) => text.startsWith("data: "))) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the answer was cut off");
}

// The replicas in a scrape, and each count that has only one series. A member's front gives all.
export function parseCounters(text) {
  const values = {};
  const replicas = new Set();
  for (const [, name, label, value] of text.matchAll(/^([\w:]+)\{.*replica="(\d+)"\} (\S+)$/gm)) {
    if (/_(total|sum|count)$/.test(name)) values[name] = Number(value);
    replicas.add(Number(label));
  }
  return { replicas, values };
}
