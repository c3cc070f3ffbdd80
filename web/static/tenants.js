// Renders each tenant's usage in the last five minutes.

import { $, createElement, setChildren } from "./dom.js";
import { formatNumber, formatPercent } from "./format.js";

function renderTenant({ name, runningCount, requestCount, rejectedCount, failedCount, promptTokens, cachedTokens, completionTokens }) {
  const renderCell = (count, isProblem) => createElement(isProblem && count ? "td.error" : "td", formatNumber(count));
  return createElement(
    "tr",
    Object.assign(createElement("th", name || createElement("i", "all others")), { scope: "row" }),
    renderCell(runningCount), renderCell(requestCount), renderCell(rejectedCount, true), renderCell(failedCount, true),
    renderCell(promptTokens), createElement("td", promptTokens ? formatPercent(cachedTokens / promptTokens) : "–"), renderCell(completionTokens),
  );
}

export function renderTenants({ tenants, hidesTenants }) {
  $("#tenants").hidden = tenants.length === 0;
  $("#hidden-tenants").hidden = !hidesTenants;
  setChildren($("#tenants tbody"), tenants.map(renderTenant));
}
