// Formats numbers, durations and times for display.

export const formatNumber = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const formatCompact = (value) => value.toLocaleString("en", { notation: "compact" });

export const formatPercent = (fraction) => (fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(fraction * 100)}%`);

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatDuration = (durationMs) => (durationMs < 999.5 ? `${formatNumber(durationMs)} ms` : `${formatNumber(durationMs / 1000)} s`);

export const formatTime = (unixTimeMs) => new Date(unixTimeMs).toLocaleTimeString("en-GB");

// sumField sums field over records whose JSON omits fields that are 0.
export const sumField = (records, field) => records.reduce((sum, record) => sum + (record[field] ?? 0), 0);
