// The panel that explains one answer. `told` is what gateway/api/explanation.py makes.
"use strict";

function tokenView({ id, logprob, parts }) {
  const part = ([text, fate]) => element("span", text[0] === "\n" ? `${fate} newline` : fate, text);
  const view = element("span", "token", parts.map(part));
  const fates = parts.map(([, fate]) => fate).join(", ");
  view.title = `id ${id ?? "unknown"}, logprob ${logprob?.toFixed(3) ?? "NaN"}: ${fates}`;
  return view;
}

function attemptView(attempt, all) {
  const which = all.length > 1 ? `, attempt ${attempt.number}` : "";
  return element(
    "div", "pair",
    element("h2", "", `Raw tokens${which}`),
    prose("pre", "raw", attempt.tokens.map(tokenView)),
    element("h2", "", attempt.rejected ? "Cleaned, then rejected" : "Cleaned"),
    prose("pre", "cleaned", attempt.cleaned),
  );
}

function callView({ path, payload }, place) {
  const title = element("summary", "", `Backend call ${place + 1}: POST ${path}`);
  return element("details", "", title, element("pre", "payload", JSON.stringify(payload)));
}

function explanationViews(told) {
  const notes = told.notes.length ? told.notes : ["It changed nothing."];
  return [
    ...told.attempts.filter(({ tokens }) => tokens.length).map((one) => attemptView(one, told.attempts)),
    element("h2", "", "What the gateway did"),
    element("ul", "notes", notes.map((note) => element("li", "", note))),
    element("h2", "", "Rendered prompt"),
    prose("pre", "prompt", told.prompts.at(-1)),
    element("h2", "", "Cache key, which this page bypasses"),
    element("pre", "cache-key", told.cache_key ?? "None: this answer would not be cached."),
    ...told.calls.map(callView),
  ];
}

// `answer` is the explained answer's element in the chat. With no `told`, shows a hint.
function explain(told, answer) {
  const panel = byId("explanation");
  document.querySelector(".chosen")?.classList.remove("chosen");
  if (told) {
    answer.classList.add("chosen");
    const back = Object.assign(link("Back to the chat", () => returnTo(answer)), { id: "back" });
    panel.replaceChildren(back, ...explanationViews(told));
  } else {
    const hint = "A finished answer is explained here: its raw tokens, prompt and backend calls.";
    panel.replaceChildren(element("p", "quiet", hint));
  }
  panel.scrollTop = 0;
}

// On a phone the panel is below the chat.
function revealExplanation() {
  byId("explanation").scrollIntoView();
  byId("explanation").focus({ preventScroll: true });
}

function returnTo(answer) {
  byId("composer").scrollIntoView({ block: "end" });
  answer.querySelector("button").focus();
}
