// Keeps the chat and the fields across a reload, in storage that ends with the tab.
// The API key is never stored, because browsers write even this storage to disk.
"use strict";

const storageKey = (name) => `playground:1:${ROOT}:${name}`;

// Says whether it worked: storage may be full, or turned off.
function store(name, value) {
  try {
    sessionStorage.setItem(storageKey(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function stored(name) {
  try {
    return JSON.parse(sessionStorage.getItem(storageKey(name)));
  } catch {
    return null;
  }
}

const savedFields = () => [...document.querySelectorAll("[data-saved]")];

function saveFields() {
  store("fields", Object.fromEntries(savedFields().map(({ id, value }) => [id, value])));
}

function restoreFields() {
  const values = stored("fields") ?? {};
  for (const field of savedFields()) field.value = values[field.id] ?? field.value;
}

// Explanations are far larger than the chat, so the older ones go first when room runs out.
function saveTurns(turns) {
  for (const explained of [turns.length, 1, 0]) {
    const first = turns.length - explained;
    const kept = turns.map((turn, place) => (place < first ? { ...turn, told: undefined } : turn));
    if (store("turns", kept)) return;
  }
  store("turns", []); // an older chat must not come back in its place
}
