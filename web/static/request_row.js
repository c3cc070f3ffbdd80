// Renders one request. The gateway stores none of its text.

import { renderBlockMap } from "./blockmap.js";
import { createElement } from "./dom.js";
import { formatCount, formatDuration, formatNumber, formatTime, sumField } from "./format.js";
import { createSearchLink } from "./search.js";
import { renderTimeline } from "./timeline.js";

const isDispatched = (request) => request.sequences.some((sequence) => sequence.stages.length > 0);

function renderBadges(request) {
  const { outcome, sequences } = request;
  const renderCount = (tagAndClasses, field, noun, suffix = "") => {
    const count = sumField(sequences, field);
    return count > 0 && createElement(tagAndClasses, formatCount(count, noun) + suffix);
  };
  return [
    request.isPlayground && createElement("span.tag", "playground"),
    request.isBackground && createElement("span.tag", "background"),
    request.sequenceCount > 1 && createElement("span.tag", formatCount(request.sequenceCount, "sequence")),
    !outcome && createElement("span.tag.live", isDispatched(request) ? "running" : "queued"),
    outcome === "cancelled" && createElement("span.tag", "cancelled"),
    outcome === "rejected" && createElement("span.badge.warning", "rejected"),
    outcome === "failed" && createElement("span.badge.critical", "failed"),
    renderCount("span.badge.warning", "blocksBad", "bad block"),
    sequences.some((sequence) => sequence.hasEmptyHandOff) && createElement("span.badge.warning", "nothing loaded"),
    renderCount("span.badge.warning", "failovers", "failover"),
    renderCount("span.tag", "tokensRecomputed", "token", " recomputed"),
    renderCount("span.tag", "preemptions", "preemption"),
  ];
}

function renderFailure({ status, code, param, cause, isMidStream }) {
  return createElement(
    "p.failure",
    createElement("b", `${status} ${code}`), param && [" in ", createElement("code", param)], ". ", cause,
    isMidStream && " The response had already started with status 200.",
  );
}

// getBlockSize uses another worker's block size if stage's worker has been removed from the pool.
function getBlockSize(model, stage) {
  const workers = model?.workers.filter((worker) => worker.blockSize > 0) ?? [];
  return (workers.find((worker) => worker.name === stage.worker) ?? workers[0])?.blockSize;
}

function renderStages({ stages, lacksBlockLookups, cachedTokens = 0, blocksLoaded = 0, hasEnded }, model) {
  if (!lacksBlockLookups) return createElement("div.stages", stages.map((stage) => renderBlockMap(stage, getBlockSize(model, stage))));
  const route = stages.map((stage) => stage.worker).join(" → ");
  // Such a worker reports its counts with the last token.
  return createElement("small", route, route && hasEnded && `: ${formatCount(cachedTokens, "token")} cached, ${formatCount(blocksLoaded, "block")} loaded`);
}

export function renderRequest(request, { startUnixTimeMs, nowMs, models }) {
  const { id, serial, tenant, route, startTimeMs, ttftMs } = request;
  const endTimeMs = request.outcome ? request.endTimeMs : nowMs;
  const usage = isDispatched(request) ? `${formatNumber(request.promptTokens)} tokens in, ${formatNumber(request.completionTokens)} out, ` : "";
  const summary = createElement(
    "p.summary",
    createElement("b", formatTime(startUnixTimeMs + startTimeMs)),
    createElement("span", usage, formatDuration(endTimeMs - startTimeMs), ttftMs && `, first token ${formatDuration(ttftMs)}`),
    renderBadges(request),
  );
  const source = createElement(
    "p.source",
    tenant && createElement("span.tenant", tenant),
    models.length > 1 && request.model && createElement("span", request.model),
    route && createElement("span", route),
    id && createSearchLink(id, serial),
  );
  const model = models.find(({ name }) => name === request.model);
  const sequences = request.sequences.filter((sequence) => sequence.stages.length > 0).flatMap((sequence) => [
    renderTimeline(sequence, startTimeMs, sequence.hasEnded ? sequence.endTimeMs : nowMs), renderStages(sequence, model),
  ]);
  return createElement("li.request", createElement("div.request-heading", summary, source), request.failure && renderFailure(request.failure), sequences);
}
