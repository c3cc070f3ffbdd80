// Renders a sequence's latency by phase.

import { createElement, setAccessibleLabel, setFlexGrow } from "./dom.js";
import { formatDuration } from "./format.js";

const labelByPhase = { queue: "queue", prefill: "prefill", handoff: "hand-off", failover: "failover", decode: "decode", response: "whole response" };

// getInterruptionTimeMs returns the time of stage's last token, or fallbackMs if it has none.
const getInterruptionTimeMs = (stage, fallbackMs) => (stage.completionTokens > 0 ? stage.lastTokenTimeMs : fallbackMs);

// generatePhaseStarts yields [phase, startTimeMs] pairs in time order. The time to the first token is prefill, on a worker
// of any role. The time from one stage's last token to the next stage's first is a hand-off or a failover.
function* generatePhaseStarts({ stages, lacksBlockLookups, lacksTokenTimes, hasLostWorker }, endTimeMs) {
  for (const [i, stage] of stages.entries()) {
    const previous = stages[i - 1];
    if (stage.isFailover) yield ["failover", getInterruptionTimeMs(previous, stage.startTimeMs)];
    else if (lacksTokenTimes && stage.role === "decode") yield ["response", stage.startTimeMs];
    else if (!previous) yield ["prefill", stage.startTimeMs];
    // vLLM's prefill stage may emit no token.
    else if (previous.completionTokens > 0 || (lacksBlockLookups && previous.role !== stage.role)) yield ["handoff", getInterruptionTimeMs(previous, stage.startTimeMs)];
    if (stage.role === "decode" && stage.completionTokens > 0 && !lacksTokenTimes) yield ["decode", stage.firstTokenTimeMs];
  }
  const last = stages.at(-1);
  if (last?.completionTokens > 0 && last.lastTokenTimeMs < endTimeMs && (hasLostWorker || last.role === "prefill")) {
    yield [hasLostWorker ? "failover" : "handoff", last.lastTokenTimeMs];
  }
}

export function renderTimeline(sequence, startTimeMs, endTimeMs) {
  const phaseStarts = [["queue", startTimeMs], ...generatePhaseStarts(sequence, endTimeMs)].filter(([phase], i, all) => phase !== all[i - 1]?.[0]);
  const phases = phaseStarts.map(([phase, phaseStartMs], i) => [phase, (phaseStarts[i + 1]?.[1] ?? endTimeMs) - phaseStartMs]);
  const labels = phases.map(([phase, durationMs]) => `${labelByPhase[phase]} ${formatDuration(durationMs)}`);
  const totalMs = endTimeMs - startTimeMs || 1;
  const bar = createElement("div.bar", phases.map(([phase, durationMs]) => setFlexGrow(createElement(`i.${phase}`), (1000 * durationMs) / totalMs)));
  const legend = createElement("p", phases.map(([phase], i) => createElement(`span.legend-item.${phase}`, labels[i])));
  return createElement("div.timeline", setAccessibleLabel(bar, labels.join(", ")), legend);
}
