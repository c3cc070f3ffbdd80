// Renders charts of the last five minutes, each with a summary value.

import { $, createElement, setAccessibleLabel, setText } from "./dom.js";
import { formatCompact, formatCount, formatDuration, formatNumber, formatPercent, formatTime, sumField } from "./format.js";
import { countRejections } from "./notices.js";

function computeRatio(buckets, numeratorField, denominatorField) {
  const denominator = sumField(buckets, denominatorField);
  return denominator ? sumField(buckets, numeratorField) / denominator : null;
}

// computeValue returns a chart's value for buckets, or null if they have no data. minAxisMax is the lowest
// maximum of the y axis. A point covers one bucket, or the windowSize buckets before it, because an
// incomplete bucket would understate a rate.
const chartSpecs = [
  {
    title: "First token", formatValue: formatDuration, minAxisMax: 10, isScatter: true,
    computeValue: (buckets) => computeRatio(buckets, "ttftSumMs", "firstTokenCount"),
    formatCaption: (buckets) => {
      const maxMs = Math.max(...buckets.map((bucket) => bucket.ttftMaxMs ?? 0));
      return maxMs ? `mean; slowest ${formatDuration(maxMs)}` : "mean latency";
    },
  },
  {
    title: "Tokens per second", formatValue: formatNumber, formatTick: formatCompact, minAxisMax: 10, windowSize: 5,
    computeValue: (buckets, bucketDurationMs) => (sumField(buckets, "completionTokens") * 1000) / (buckets.length * bucketDurationMs),
    formatCaption: () => "in the last 10 s",
  },
  {
    title: "Rejection rate", formatValue: formatPercent, minAxisMax: 1, isFaultCount: true,
    computeValue: (buckets) => {
      const requestCount = sumField(buckets, "requestCount");
      return requestCount ? Math.min(1, countRejections(buckets) / requestCount) : null;
    },
    formatCaption: (buckets) => `of ${formatCount(sumField(buckets, "requestCount"), "request")}`,
  },
  {
    title: "Cache hit rate", formatValue: formatPercent, minAxisMax: 1, isScatter: true,
    computeValue: (buckets) => computeRatio(buckets, "cachedTokens", "promptTokens"),
    formatCaption: () => "of prompt tokens",
  },
  {
    title: "Bad blocks", formatValue: formatNumber, formatTick: formatCompact, minAxisMax: 2, isFaultCount: true,
    computeValue: (buckets) => sumField(buckets, "blocksBad"),
    formatCaption: (buckets) => `of ${formatNumber(sumField(buckets, "blocksLoaded") + sumField(buckets, "blocksBad"))} read`,
  },
  {
    title: "Recomputed tokens", formatValue: formatNumber, formatTick: formatCompact, minAxisMax: 20, isFaultCount: true,
    computeValue: (buckets) => sumField(buckets, "tokensRecomputed"),
    formatCaption: () => "of bad or lost blocks",
  },
];

const createColorGetter = (propertyName) => () => getComputedStyle(document.body).getPropertyValue(propertyName);

// roundUpAxisMax rounds value up to 1, 2, 4, 6 or 8 times a power of ten, so that the middle tick is also a round number.
function roundUpAxisMax(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 4, 6, 8, 10].find((multiplier) => multiplier * magnitude >= value);
}

function buildSeriesOptions({ isFaultCount, isScatter }) {
  if (isFaultCount) return { fill: createColorGetter("--bad"), width: 0, points: { show: false }, paths: uPlot.paths.bars({ size: [1, 4, 3] }) };
  if (isScatter) return { paths: () => null, points: { show: true, size: 4, width: 0, fill: createColorGetter("--loaded") } };
  return { stroke: createColorGetter("--loaded"), fill: createColorGetter("--accent-background"), width: 1.5, points: { show: false } };
}

function buildPlotOptions(spec, onCursor) {
  const axis = { stroke: createColorGetter("--muted"), font: "11px system-ui, sans-serif", ticks: { show: false }, gap: 4 };
  return {
    width: 0, height: 0, padding: [8, 12, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false }, sync: { key: "charts" } },
    hooks: { setCursor: [onCursor] },
    scales: { x: { time: false, range: [-300, 0] }, y: { range: (_, __, max) => [0, roundUpAxisMax(Math.max(max, spec.minAxisMax))] } },
    axes: [
      { ...axis, size: 22, gap: 6, grid: { show: false }, splits: () => [-300, 0], values: () => ["5 min ago", "now"] },
      {
        ...axis, size: 48, grid: { stroke: createColorGetter("--border"), width: 1 },
        splits: (_, __, ___, max) => [0, max / 2, max],
        values: (_, splits) => splits.map((value) => (value ? (spec.formatTick ?? spec.formatValue)(value) : "")),
      },
    ],
    series: [{}, buildSeriesOptions(spec)],
  };
}

function getPointBuckets({ windowSize }, history, index) {
  return windowSize ? history.slice(Math.max(0, index - windowSize), Math.max(1, index)) : [history[index]];
}

// createChart appends a card, and returns the function that updates it from a state.
function createChart(spec) {
  const [valueElement, captionElement] = [createElement("b"), createElement("small")];
  const container = setAccessibleLabel(createElement("div.plot"), `${spec.title} over the last five minutes`);
  const summary = createElement("p.chart-summary", valueElement, " ", captionElement);
  $("#charts").append(createElement("div.card", createElement("h3", spec.title), summary, container));
  let state;

  // While the cursor is over the plot, the summary shows the point at cursorIndex.
  function renderSummary({ cursor: { idx: cursorIndex } }) {
    if (!state) return;
    const { history, bucketDurationMs, startUnixTimeMs, nowMs } = state;
    const summaryBuckets = spec.windowSize ? getPointBuckets(spec, history, history.length - 1) : history;
    const value = spec.computeValue(cursorIndex == null ? summaryBuckets : getPointBuckets(spec, history, cursorIndex), bucketDurationMs);
    const caption = cursorIndex == null
      ? spec.formatCaption(summaryBuckets)
      : `at ${formatTime(startUnixTimeMs + nowMs - (history.length - 1 - cursorIndex) * bucketDurationMs)}`;
    setText(valueElement, value === null ? "–" : spec.formatValue(value));
    setText(captionElement, caption);
    valueElement.classList.toggle("error", Boolean(spec.isFaultCount && value));
  }

  const plot = new uPlot(buildPlotOptions(spec, renderSummary), [[], []], container);
  new ResizeObserver(() => plot.setSize({ width: container.clientWidth, height: container.clientHeight })).observe(container);
  return (newState) => {
    const { history, bucketDurationMs } = (state = newState);
    const offsetsInSeconds = history.map((_, i) => ((i + 1 - history.length) * bucketDurationMs) / 1000);
    plot.setData([offsetsInSeconds, history.map((_, i) => spec.computeValue(getPointBuckets(spec, history, i), bucketDurationMs))]);
    renderSummary(plot);
  };
}

let chartUpdaters;

export function renderCharts(state) {
  chartUpdaters ??= chartSpecs.map(createChart);
  chartUpdaters.forEach((updateChart) => updateChart(state));
}
