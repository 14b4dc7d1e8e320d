// Connects the buttons and fields, and starts the page.
"use strict";

const DOUBLE_TAP_MS = 400;

let running = null; // the AbortController of the answer that is being written
let lastPress = -Infinity;

function setRunning(controller) {
  const onButton = [byId("send"), byId("halt")].includes(document.activeElement);
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("halt").hidden = !running;
  byId("turns").ariaBusy = String(Boolean(running));
  if (onButton) byId("message").focus(); // a hidden button would drop the focus
}

function showMistake(mistake) {
  document.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
  showError(byId("mistake"), mistake);
  mistake?.field.setAttribute("aria-invalid", "true");
}

function layOutFields() {
  byId("grammar-field").hidden = !["json", "regex"].includes(byId("format").value);
  following(() => document.querySelectorAll("textarea").forEach(fitToText));
}

function setMessage(text) {
  byId("message").value = text;
  layOutFields();
  saveFields();
}

async function send() {
  const question = byId("message").value;
  byId("message").focus();
  if (running || !question.trim()) return;
  let request;
  try {
    request = readRequest(messagesWith(question));
  } catch (error) {
    if (error instanceof Mistake) return showMistake(error);
    throw error;
  }
  showMistake();
  setMessage("");
  setRunning(new AbortController());
  const turn = await ask(question, request, running.signal).finally(() => setRunning(null));
  if (turn?.error && !byId("message").value) setMessage(question);
  if (turn?.error?.code === UNREACHABLE.error.code) refreshModels();
}

// Send and Stop take each other's place, so the second half of a double click would undo the first.
function onSinglePress(button, action) {
  button.onclick = (event) => {
    event.preventDefault();
    const doubleTap = event.pointerType === "touch" && event.timeStamp - lastPress < DOUBLE_TAP_MS;
    lastPress = event.timeStamp;
    byId("message").focus();
    if (event.detail < 2 && !doubleTap) action();
  };
}

onSinglePress(byId("send"), send);
onSinglePress(byId("halt"), () => running?.abort("stopped"));
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("clear").onclick = () => {
  running?.abort();
  showChat([]);
  saveTurns(turns);
  byId("message").focus();
};
byId("key").onchange = refreshModels;
byId("model").onchange = () => store("model", byId("model").value);
addEventListener("input", ({ target }) => {
  if (target.ariaInvalid || target === byId("format")) showMistake();
  layOutFields();
  saveFields();
});
addEventListener("resize", layOutFields);
addEventListener("focus", refreshModels);
// The browser would close the connection next, which looks like the gateway's fault.
addEventListener("beforeunload", () => running?.abort("unfinished"));
addEventListener("pagehide", () => saveTurns(turns));

restoreFields();
layOutFields();
showChat(stored("turns") ?? []);
refreshModels();
