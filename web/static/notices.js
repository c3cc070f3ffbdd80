// Renders a notice for each current problem. A notice is [severity, title, impact].

import { $, createElement, setChildren } from "./dom.js";
import { hasRole, isInService, isSaveFailing, isUnhealthy } from "./fleet.js";
import { formatCount, formatNumber, formatPercent, formatTime, sumField } from "./format.js";

// Some client errors are normal, so they affect the status only above this fraction of requests.
const clientErrorWarningFraction = 0.1;

const periodSuffix = "in the last 5 minutes.";

const formatModelSuffix = (name, models) => (models.length > 1 ? ` of ${name}` : "");

function* generateModelNotices({ name, workers, fingerprintDifferences, handOffMismatchCount }, models) {
  const modelSuffix = formatModelSuffix(name, models);
  const servingWorkers = workers.filter(isInService);
  if (servingWorkers.length === 0) {
    yield ["critical", `No worker${modelSuffix} is available.`, "Requests get a 503 until one recovers."];
    return;
  }
  const unhealthyWorkers = workers.filter(isUnhealthy);
  if (unhealthyWorkers.length > 0) {
    const title = unhealthyWorkers.length === 1
      ? `${unhealthyWorkers[0].name}${modelSuffix} is ${unhealthyWorkers[0].health}.`
      : `${unhealthyWorkers.length} workers${modelSuffix} are not healthy.`;
    const missingRole = ["prefill", "decode"].find((role) => workers.some(hasRole(role)) && !servingWorkers.some(hasRole(role)));
    yield ["warning", title, missingRole ? `No ${missingRole} worker is available, so the other pool runs that stage.` : "The other workers serve the requests."];
  }
  if (fingerprintDifferences.length > 0) {
    const title = `The workers${modelSuffix} differ in ${fingerprintDifferences.join(", ")}.`;
    yield ["warning", title, "Their output differs, and streams cannot fail over between them. The gateway's log has each worker's fingerprint."];
  }
  if (handOffMismatchCount > 0) {
    const title = `${formatCount(handOffMismatchCount, "decode worker")}${modelSuffix} cannot load the prefill pool's blocks.`;
    yield ["warning", title, "Their block namespace differs, so they compute prompts themselves. Give both pools the same block size."];
  }
  const storeDownCount = servingWorkers.filter((worker) => worker.store === "down").length;
  if (storeDownCount > 0) {
    const title = `The store is down for ${formatCount(storeDownCount, "worker")}${modelSuffix}.`;
    yield ["warning", title, "Decode workers compute prompts themselves, which is slower."];
  }
  const saveFailingCount = servingWorkers.filter(isSaveFailing).length;
  if (saveFailingCount > 0) {
    const title = `The store refused the last write of ${formatCount(saveFailingCount, "worker")}${modelSuffix}.`;
    yield ["warning", title, "Redis may be full or read-only; the workers' logs have its reply. Prompts are computed twice."];
  }
}

function* generateWorkerLossNotices({ workerLosses, models, startUnixTimeMs }) {
  if (workerLosses.length === 0) return;
  const names = workerLosses.slice(-3).map(({ model, worker }) => worker + formatModelSuffix(model, models));
  if (workerLosses.length > names.length) names.push(`${workerLosses.length - names.length} more`);
  const title = `${new Intl.ListFormat("en").format(names)} ${names.length === 1 ? "was" : "were"} lost at ${formatTime(startUnixTimeMs + workerLosses.at(-1).lastTimeMs)}.`;
  yield ["warning", title, `A crash, stall or error interrupted ${formatCount(sumField(workerLosses, "sequenceCount"), "sequence")}.`];
}

// rejectionCauses has a description for each of a bucket's rejection counts.
const rejectionCauses = { unavailableCount: "overloaded or unavailable (503)", rateLimitedCount: "over a limit (429)", clientErrorCount: "invalid (other 4xx)" };

export const countRejections = (buckets) => Object.keys(rejectionCauses).reduce((sum, field) => sum + sumField(buckets, field), 0);

function* generateRejectionNotices(history) {
  const rejectedCount = countRejections(history);
  if (rejectedCount === 0) return;
  const fraction = Math.min(1, rejectedCount / sumField(history, "requestCount"));
  const causes = Object.entries(rejectionCauses).map(([field, cause]) => [sumField(history, field), cause]);
  yield [
    rejectedCount > sumField(history, "clientErrorCount") || fraction >= clientErrorWarningFraction ? "warning" : "neutral",
    `${formatCount(rejectedCount, "request")} rejected (${formatPercent(fraction)}) ${periodSuffix}`,
    `${causes.filter(([count]) => count > 0).map(([count, cause]) => `${formatNumber(count)} ${cause}`).join(", ")}.`,
  ];
}

function* generateTrafficNotices(history) {
  const [failedCount, badBlockCount, emptyHandOffCount] = ["failedCount", "blocksBad", "emptyHandOffCount"].map((field) => sumField(history, field));
  if (failedCount) yield ["critical", `${formatCount(failedCount, "request")} failed ${periodSuffix}`, "The Failed filter lists the causes."];
  yield* generateRejectionNotices(history);
  if (badBlockCount) yield ["warning", `${formatCount(badBlockCount, "bad block")} ${periodSuffix}`, "A bad block is recomputed, so no response has changed."];
  if (emptyHandOffCount) {
    const title = `${formatNumber(emptyHandOffCount)} of ${formatCount(sumField(history, "handOffCount"), "hand-off")} loaded nothing ${periodSuffix}`;
    yield ["warning", title, "These prompts are computed twice. Check that both pools use one store, and that it has free memory."];
  }
}

// renderNotices returns the overall status as [severity, text].
export function renderNotices(state) {
  const { models, history } = state;
  const notices = [...models.flatMap((model) => [...generateModelNotices(model, models)]), ...generateWorkerLossNotices(state), ...generateTrafficNotices(history)];
  setChildren($("#notices"), notices.map(([severity, title, impact]) => createElement(`li.${severity}`, createElement("b", title), " ", impact)));
  if (models.length === 0) return ["neutral", "Starting"];
  if (notices.every(([severity]) => severity === "neutral")) return ["success", "Healthy"];
  return notices.some(([severity]) => severity === "critical") ? ["critical", "Needs attention"] : ["warning", "Degraded"];
}
