// Renders each model's prefill pool, store and decode pool, in the order in which KV blocks pass through them.

import { $, createElement, setAccessibleLabel, setChildren, setFlexGrow } from "./dom.js";
import { formatNumber, formatPercent } from "./format.js";

const severityByHealth = {
  healthy: "success", leaving: "neutral", draining: "neutral", drained: "neutral",
  failing: "warning", stuck: "critical", down: "critical", refused: "critical",
};

export const isInService = (worker) => worker.health === "healthy" || worker.health === "failing";

export const isUnhealthy = (worker) => ["warning", "critical"].includes(severityByHealth[worker.health]);

export const isSaveFailing = (worker) => worker.store === "up" && worker.isSaveFailing;

export const hasRole = (role) => (worker) => worker.role === role || worker.role === "both";

function renderPageUsage({ pages, pagesInUse }) {
  const meter = createElement("span.meter", setFlexGrow(createElement("i"), pagesInUse), setFlexGrow(createElement("span"), pages - pagesInUse));
  const label = `${formatNumber(pagesInUse)} of ${formatNumber(pages)} pages in use`;
  return createElement("span.pages", setAccessibleLabel(meter, label), `${formatPercent(pagesInUse / (pages || 1))} of pages`);
}

// renderWorker omits the load and page usage of an unreachable worker, because its last report is stale.
function renderWorker(worker) {
  const isReachable = worker.health !== "down" && worker.health !== "refused";
  return createElement(
    "li.worker",
    createElement("span.name", createElement("b", worker.name), " ", createElement("small", worker.address)),
    createElement(`span.badge.${severityByHealth[worker.health]}`, worker.health),
    isReachable && [createElement("span.load", `${formatNumber(worker.running)} running, ${formatNumber(worker.waiting)} waiting`), worker.pages > 0 && renderPageUsage(worker)],
    worker.errorMessage && createElement("small.error-message", worker.errorMessage),
  );
}

function renderCard(title, subtitle, status, ...body) {
  const heading = createElement("div.heading", createElement("h3", title, " ", createElement("small", subtitle)), status);
  return createElement("div.card", heading, body);
}

function renderPool(title, subtitle, workers) {
  const healthyWorkers = workers.filter((worker) => worker.health === "healthy");
  const rows = [...workers.filter((worker) => worker.health !== "healthy"), ...healthyWorkers].map(renderWorker);
  if (rows.length === 0) return renderCard(title, subtitle, "", createElement("p.hint", "This pool has no dedicated workers."));
  return renderCard(title, subtitle, createElement("small", `${healthyWorkers.length} of ${rows.length} healthy`), createElement("ul", rows));
}

// getStoreState returns [severity, state, explanation]. A gateway has only its workers' reports of the store.
function getStoreState(workers) {
  const states = workers.filter(isInService).map((worker) => worker.store);
  if (states.length === 0) return ["neutral", "unknown", "No worker reports its state."];
  if (states.every((state) => state === "down")) return ["critical", "down", "No worker can reach it."];
  if (states.includes("down")) return ["warning", "partly down", "Some workers cannot reach it."];
  if (workers.filter(isInService).some(isSaveFailing)) return ["warning", "degraded", "It is reachable, but writes fail."];
  if (states.includes("private")) return ["neutral", "not shared", "Some workers do not share their blocks."];
  return ["success", "up", "Every worker in service reaches it."];
}

function renderModel({ name, running, waiting, workers }) {
  const [prefillWorkers, decodeWorkers, combinedWorkers] = ["prefill", "decode", "both"].map((role) => workers.filter((worker) => worker.role === role));
  const [severity, storeState, explanation] = getStoreState(workers);
  const storeCard = renderCard("Store", "holds KV blocks", createElement(`span.badge.${severity}`, storeState), createElement("p.hint", explanation));
  const topology = createElement(
    "div.topology",
    renderPool("Prefill", "computes prompts", prefillWorkers), createElement("i.arrow"),
    storeCard, createElement("i.arrow"),
    renderPool("Decode", "generates tokens", decodeWorkers),
  );
  const combinedCard = renderPool("Workers", "prefill and decode", combinedWorkers);
  const body = combinedWorkers.length === 0 ? topology
    : combinedWorkers.length < workers.length ? [topology, combinedCard]
    : createElement("div.topology.single-pool", combinedCard, createElement("i.arrow"), storeCard);
  const queueSummary = createElement("small", `${formatNumber(running)} in progress, ${formatNumber(waiting)} in this gateway's queue`);
  const heading = createElement("div.heading", createElement("h2", createElement("small", "Model"), " ", name), queueSummary);
  return createElement("section.model", heading, body);
}

export function renderFleet({ models }) {
  const sections = models.length > 0 ? models.map(renderModel) : [createElement("p.card.hint", "The model is still loading. Its workers will appear here.")];
  setChildren($("#fleet"), sections);
}
