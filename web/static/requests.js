// Renders the requests that match the search, or else the selected filter.

import { $, createElement, setChildren } from "./dom.js";
import { formatNumber } from "./format.js";
import { renderRequest } from "./request_row.js";
import { fetchMatches, getSearchQuery } from "./search.js";

const searchTimeoutMs = 5000;

const getDurationMs = ({ startTimeMs, endTimeMs }) => endTimeMs - startTimeMs;

// The state lists requests newest first. compare, if set, replaces that order.
const filters = {
  all: { matches: () => true, emptyText: "No requests yet. Send one from the playground, and its timeline and blocks will appear here." },
  running: { matches: ({ outcome }) => !outcome, compare: (a, b) => a.serial - b.serial, emptyText: "No request is in progress." },
  slowest: { matches: ({ isSlowest }) => isSlowest, compare: (a, b) => getDurationMs(b) - getDurationMs(a), emptyText: "No request was served in the last 5 minutes." },
  failed: { matches: ({ outcome }) => outcome === "failed", emptyText: "No request has failed." },
  rejected: { matches: ({ outcome }) => outcome === "rejected", emptyText: "No request has been rejected." },
  faulty: { matches: ({ isFaulty }) => isFaulty, emptyText: "No request has had a bad block, an empty hand-off or a lost worker." },
  playground: { matches: ({ isPlayground }) => isPlayground, emptyText: "Nothing has been sent from the playground." },
};

function renderRows(requests, state, emptyText, footnote) {
  const rows = requests.length > 0 ? requests.map((request) => renderRequest(request, state)) : [createElement("li.empty", emptyText)];
  setChildren($("#requests"), footnote ? [...rows, createElement("li.hint", footnote)] : rows);
}

function renderFiltered(state) {
  const filter = filters[$("#filter :checked").value];
  const requests = state.requests.filter(filter.matches).sort(filter.compare ?? (() => 0));
  const unlistedCount = filter === filters.running ? state.runningCount - requests.length : 0;
  renderRows(requests, state, filter.emptyText, unlistedCount > 0 && `${formatNumber(unlistedCount)} newer requests are also in progress.`);
}

let lastRenderSerial = 0;

export async function renderRequests(state) {
  const [query, renderSerial] = [getSearchQuery(), ++lastRenderSerial];
  $("#filter").classList.toggle("inactive", Boolean(query));
  if (!query) return renderFiltered(state);
  const result = await fetchMatches(query, AbortSignal.timeout(searchTimeoutMs)).catch(() => null);
  if (renderSerial !== lastRenderSerial) return;
  if (!result) return renderRows([], state, "The gateway did not answer the search.");
  const emptyText = `No request has that ${state.hidesTenants ? "exact " : ""}id. It may be too old, or another gateway may have served it; search the logs for it.`;
  renderRows(result.requests, { ...state, nowMs: result.nowMs }, emptyText);
}
