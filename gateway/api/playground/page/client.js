// Calls the gateway. A failure is a value in the shape of the gateway's own: { error }.
"use strict";

// Relative to the page, so that a path prefix works.
const ROOT = location.origin + location.pathname.replace(/\/+playground\/*$/, "");
const LISTING_DEADLINE_MS = 10_000;

const failure = (code, message) => ({ error: { code, message } });
const UNREACHABLE = failure("unreachable", "The gateway cannot be reached. Is it running?");
const BROKEN_OFF = failure("unreachable", "The connection closed before the answer was complete.");
const MISTYPED_KEY = failure("mistyped_key", "An API key has only ASCII characters. Check the API key field.");

const typedKey = () => byId("key").value.trim().replace(/^bearer\s+/i, "");

// Gives { reply } if the status is a success.
async function call(path, options) {
  const key = typedKey();
  if (/[^ -~]/.test(key)) return MISTYPED_KEY;
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const reply = await fetch(ROOT + path, { ...options, headers }).catch(() => null);
  if (!reply) return UNREACHABLE;
  if (reply.ok) return { reply };
  const body = await reply.json().catch(() => null);
  return body?.error?.message ? body : foreign(reply);
}

function foreign({ status }) {
  return failure("unreachable", `Something other than the gateway answered, with status ${status}.`);
}

// Gives { names }.
async function fetchModels() {
  const signal = AbortSignal.timeout(LISTING_DEADLINE_MS);
  const { reply, error } = await call("/v1/models", { signal });
  if (error) return { error };
  const listing = await reply.json().catch(() => null);
  return listing?.data ? { names: listing.data.map(({ id }) => id) } : foreign(reply);
}

// Yields the chunks of an answer, then its explanation. Either may have an error.
async function* streamAnswer(request, signal) {
  const options = { method: "POST", body: JSON.stringify(request), signal };
  const { reply, ...refusal } = await call("/playground/explain", options);
  if (!reply) return yield refusal;
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}
