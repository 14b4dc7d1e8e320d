// The chat: its turns, how they look, and which of them the model is sent again.
"use strict";

// A turn is a question with what came of it:
// { question, thought, text, ending, error, answeredBy, told }. `ending` is a key of ENDINGS, or
// another finish reason.
let turns = [];

const ENDINGS = {
  stop: "finished",
  length: "cut off at the token limit",
  stopped: "stopped by you",
  unfinished: "interrupted by a reload",
};

const isInHistory = (turn) => !turn.error && turn.text.trim() !== "";

function messagesWith(question) {
  const earlier = turns.filter(isInHistory).flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.text },
  ]);
  return [...earlier, { role: "user", content: question }];
}

function statusOf(turn) {
  const facts = turn.error ? [] : [ENDINGS[turn.ending] ?? turn.ending];
  if (turn.answeredBy) facts.push(`answered by ${turn.answeredBy}`);
  if (!isInHistory(turn)) facts.push(`${turn.error ? "" : "no answer text, so "}left out of the history`);
  return facts.join(" · ");
}

class TurnView {
  constructor(turn) {
    this.turn = turn;
    this.question = prose("div", "turn user", turn.question);
    this.thought = prose("div", "thought");
    this.text = prose("div", "text");
    this.status = element("div", "status", "…");
    this.answer = element("div", "turn assistant", this.thought, this.text, this.status);
    this.append(turn.thought, turn.text);
    byId("turns").append(this.question, this.answer);
  }

  append(thought, text) {
    if (thought) this.thought.append(thought);
    if (text) this.text.append(text);
  }

  finish() {
    const { turn } = this;
    for (const half of [this.question, this.answer]) half.classList.toggle("left-out", !isInHistory(turn));
    if (turn.error) this.status.before(element("div", "error", errorParts(turn.error)));
    this.status.textContent = statusOf(turn);
    const open = () => {
      this.explain();
      revealExplanation();
    };
    if (turn.told) this.status.append(link("Explain", open));
  }

  explain() {
    explain(this.turn.told, this.answer);
  }
}

// Runs a change, and keeps the end of the chat in view if it was. On a phone the page scrolls too.
function following(change) {
  const [list, composer] = [byId("turns"), byId("composer")];
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  const { top, bottom } = composer.getBoundingClientRect();
  change();
  if (atEnd) list.scrollTop = list.scrollHeight;
  if (top >= 0 && bottom <= innerHeight + 1) composer.scrollIntoView({ block: "nearest" });
}

function showEndOfChat() {
  byId("turns").scrollTop = byId("turns").scrollHeight;
  byId("composer").scrollIntoView({ block: "nearest" });
}

function takeEvent(view, { choices, explanation, error }) {
  const { turn } = view;
  const { delta, finish_reason: ending } = choices?.[0] ?? {};
  const [thought, text] = [delta?.reasoning_content ?? "", delta?.content ?? ""];
  turn.thought += thought;
  turn.text += text;
  following(() => view.append(thought, text));
  if (ending) turn.ending = ending;
  if (explanation?.prompts.length) turn.told = explanation;
  if (error) turn.error = error;
}

// Gives the turn once it has ended, or nothing if the chat was cleared meanwhile. If `signal`
// aborts, its reason is the turn's ending.
async function ask(question, request, signal) {
  const turn = { question, thought: "", text: "", ending: "unfinished" };
  const view = new TurnView(turn);
  turns.push(turn);
  showEndOfChat();
  const chosen = byId("model").value;
  const stopped = new Promise((resolve) => signal.addEventListener("abort", () => resolve()));
  const model = await Promise.race([modelToAsk(), stopped]);
  for await (const event of streamAnswer({ model, ...request }, signal)) takeEvent(view, event);
  if (!turns.includes(turn)) return undefined;

  if (turn.ending === "unfinished") {
    if (signal.aborted) Object.assign(turn, { ending: signal.reason, error: undefined });
    else turn.error ??= BROKEN_OFF.error;
  }
  if (turn.error) turn.error = reworded(turn.error);
  else if (chosen && turn.told && turn.told.model !== chosen) turn.answeredBy = turn.told.model;
  following(() => view.finish());
  view.explain();
  saveTurns(turns);
  return turn;
}

function showChat(saved) {
  turns = saved;
  byId("turns").replaceChildren();
  const views = turns.map((turn) => new TurnView(turn));
  for (const view of views) view.finish();
  if (!views.length) return explain();
  views.at(-1).explain();
  showEndOfChat();
}
