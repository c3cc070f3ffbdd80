// The search by request id. The URL's fragment holds the query, so that a link can select a request.

import { fetchAdmin } from "./admin.js";
import { $, createElement } from "./dom.js";

const searchInput = $("#search");

// getSearchQuery returns the parameters id and serial, or null if there is no search.
export function getSearchQuery() {
  const query = new URLSearchParams(location.hash.slice(1));
  return query.get("id") ? query : null;
}

// createSearchLink links to the request with serial, or without one to all requests with id.
export function createSearchLink(id, serial) {
  const href = `#${new URLSearchParams(serial ? { id, serial } : { id })}`;
  return Object.assign(createElement("a.request-id", id), { href, title: "Link to this request" });
}

export async function fetchMatches(query, signal) {
  const response = await fetchAdmin(`search?${query}`, { signal });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

// parseRequestId also accepts a pasted header line or a quoted id.
const parseRequestId = (text) => text.replace(/^\W*(x-)?request-id["']?:\s/i, "").replace(/^[\s"'`]+|[\s"'`,]+$/g, "");

function replaceSearch(id) {
  history.replaceState(null, "", id ? `#${new URLSearchParams({ id })}` : location.pathname + location.search);
}

function showQuery() {
  searchInput.value = getSearchQuery()?.get("id") ?? "";
}

export function scrollToMatches() {
  if (getSearchQuery()) searchInput.closest(".card").scrollIntoView({ block: "nearest" });
}

export function clearSearch() {
  replaceSearch("");
  showQuery();
}

export function addSearchListener(onChange) {
  searchInput.addEventListener("input", () => {
    replaceSearch(parseRequestId(searchInput.value));
    onChange();
  });
  addEventListener("hashchange", () => {
    showQuery();
    scrollToMatches();
    onChange();
  });
  showQuery();
}
