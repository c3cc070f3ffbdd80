// Polls the gateway's state, and renders the panels from it.

import { clearAdminKey, fetchAdmin, hasAdminKey, setAdminKey } from "./admin.js";
import { renderCharts } from "./charts.js";
import { $, setText } from "./dom.js";
import { renderFleet } from "./fleet.js";
import { formatTime } from "./format.js";
import { renderNotices } from "./notices.js";
import { renderModelOptions } from "./playground.js";
import { renderRequests } from "./requests.js";
import { addSearchListener, clearSearch, scrollToMatches } from "./search.js";
import { renderTenants } from "./tenants.js";

const pollIntervalMs = 1000;
const pollTimeoutMs = 5000;

let state;
let isPaused = false;

function renderStatus(severity, text) {
  $("#status").className = `badge ${severity}`;
  setText($("#status"), text);
  $("main").classList.toggle("stale", severity === "disconnected");
}

// lock reloads the page, which discards its data, the conversation and the API key.
function lock() {
  clearAdminKey();
  location.reload();
}

function showUnlockForm(errorText) {
  clearAdminKey();
  $("#unlock").hidden = false;
  renderStatus("neutral", "Locked");
  setText($("#unlock-error"), errorText);
  $("#unlock").elements.key.focus();
}

function renderState() {
  const isFirstRender = $("main").hidden;
  $("#unlock").hidden = true;
  $("main").hidden = $("#pause").hidden = false;
  $("#lock").hidden = !hasAdminKey();
  renderStatus(...renderNotices(state));
  renderFleet(state);
  renderCharts(state);
  renderRequests(state);
  renderTenants(state);
  renderModelOptions(state.models);
  if (isFirstRender) scrollToMatches();
}

// The unlock form shows unauthorizedText if the gateway rejects the admin key.
async function refreshState(unauthorizedText = "") {
  try {
    const response = await fetchAdmin("state", { signal: AbortSignal.timeout(pollTimeoutMs) });
    if (response.status === 401) return state ? lock() : showUnlockForm(unauthorizedText);
    if (!response.ok) throw new Error(response.statusText);
    const newState = await response.json();
    if (isPaused) return;
    state = newState;
  } catch {
    return renderStatus("disconnected", `No response from the gateway${state ? ` since ${formatTime(state.startUnixTimeMs + state.nowMs)}` : ""}`);
  }
  renderState();
}

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setAdminKey(event.target.elements.key.value);
  event.target.reset();
  refreshState("That is not the admin key.");
});

$("#lock").addEventListener("click", lock);

$("#pause").addEventListener("click", () => {
  isPaused = !isPaused;
  setText($("#pause"), isPaused ? "Resume" : "Pause");
  if (isPaused) renderStatus("neutral", `Paused at ${formatTime(state.startUnixTimeMs + state.nowMs)}`);
});

// Unlike "change", "click" also fires for the selected filter, and for the arrow keys.
$("#filter").addEventListener("click", () => {
  clearSearch();
  renderRequests(state);
});

addSearchListener(() => state && renderRequests(state));

await refreshState();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, pollIntervalMs));
  if (!isPaused && !document.hidden && $("#unlock").hidden) await refreshState();
}
