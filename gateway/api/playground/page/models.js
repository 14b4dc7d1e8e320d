// Keeps the list of models, and the banner above the chat, true to the gateway as it is now.
"use strict";

const RETRY_MS = 2000;
const NO_MODELS = { code: "", message: "No model is ready yet. Waiting for the backend to start." };

let latestListing = null;
let listingRetry = null;

async function refreshModels() {
  clearTimeout(listingRetry);
  const listing = (latestListing = fetchModels());
  const { names = [], error } = await listing;
  if (listing === latestListing) showModels(names, error ?? (names.length ? null : NO_MODELS));
  return names;
}

function showModels(names, problem) {
  const select = byId("model");
  // Replacing the options would close the list under someone who is choosing.
  if (JSON.stringify(names) !== JSON.stringify([...select.options].map(({ value }) => value))) {
    const wanted = select.value || stored("model");
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === wanted)));
  }
  showError(byId("problem"), problem && reworded(problem));
  // Waiting does not mend a key, and each try would be a line in the gateway's log.
  const needsKey = ["invalid_api_key", MISTYPED_KEY.error.code].includes(problem?.code);
  if (problem && !needsKey) listingRetry = setTimeout(refreshModels, RETRY_MS);
}

// The gateway may have restarted with other models since the list was made.
async function modelToAsk() {
  const wanted = byId("model").value || stored("model");
  const names = await refreshModels();
  return names.includes(wanted) ? wanted : names[0];
}
