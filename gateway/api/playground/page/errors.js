// Words the gateway's errors for someone who sees this page's fields, and no headers or JSON.
"use strict";

const LABELS = {
  model: "Model",
  temperature: "Temperature",
  max_tokens: "Max tokens",
  stop: "Stop",
  response_format: "Format",
  messages: "The chat",
};

const firstSentence = (message) => message.split(/(?<=\.) /)[0];

// The gateway's own advice for these names things that the page does not have.
const ADVICE = {
  invalid_api_key: () =>
    typedKey()
      ? "The gateway does not know this key. Check the API key field."
      : "This gateway needs a key. Enter yours in the API key field.",
  model_not_found: () => "The gateway no longer serves this model. Choose another under Model.",
  model_not_allowed: () => "This key may not use this model. Choose another under Model.",
  context_length_exceeded: (message) =>
    `${firstSentence(message)} Shorten the message, lower Max tokens, or press Clear to start a new chat.`,
  request_too_large: () => "The chat is too large to send. Shorten the message, or press Clear.",
  empty_output: () => "The model ended its answer without any text. Reword the message, or raise Temperature.",
  nan_output: () =>
    "The model produced NaN, so its answer would be garbage. Try another Temperature. " +
    "If it goes on, the backend's weights or number format are at fault.",
};

// A field's name is replaced only where it cannot be an ordinary word or the user's own text.
function withLabels(message) {
  return message
    .replace(/^(\w+)[\w.[\]]*(?=: )/, (path, name) => (Object.hasOwn(LABELS, name) ? LABELS[name] : path))
    .replaceAll("Leave out response_format", "Set Format to Text")
    .replace(/(?<=^| )(response_format|max_tokens)(\.\w+)*\b/g, (_, name) => LABELS[name])
    .replace(/(?<=[Rr]aise |[Ll]ower )the token limit/g, LABELS.max_tokens)
    .replace("Use /v1/completions, or start", "Start");
}

const reworded = ({ code, message }) => ({ code, message: (ADVICE[code] ?? withLabels)(message) });

// The code stays, in small print, since the manual and the log go by it.
function errorParts({ code, message }) {
  const pagesOwn = [UNREACHABLE, MISTYPED_KEY].some(({ error }) => error.code === code);
  return code && !pagesOwn ? [message, element("small", "", code)] : [message];
}

// With no error, hides the banner.
function showError(banner, error) {
  const parts = error ? errorParts(error) : [];
  // A screen reader would read out an unchanged alert again.
  if (element("div", "", parts).textContent !== banner.textContent) banner.replaceChildren(...parts);
  banner.hidden = !error;
}
