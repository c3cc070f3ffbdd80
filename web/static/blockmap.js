// Renders the source of each KV block that a stage needed for its first token.

import { createElement, setAccessibleLabel, setFlexGrow } from "./dom.js";
import { formatNumber } from "./format.js";

// With more than maxCells blocks, adjacent blocks with the same result are merged into one cell.
const maxCells = 80;

// getBlockResults returns one result per block, including a partial last block.
function getBlockResults(stage, blockSize) {
  const defaultResult = stage.completionTokens > 0 && !stage.isTruncated ? "computed" : "unknown";
  const blockResults = new Array(Math.ceil(stage.startLen / blockSize)).fill(defaultResult);
  // Bad ranges are applied last, so that a later cache hit does not hide a bad block.
  for (const range of [...stage.blockRanges, ...stage.blockRanges.filter(({ result }) => result === "bad")]) {
    blockResults.fill(range.result, range.firstIndex, range.firstIndex + range.blockCount);
  }
  return blockResults;
}

function renderCells(blockResults) {
  const cells = [];
  for (const result of blockResults) {
    if (blockResults.length > maxCells && cells.at(-1)?.result === result) cells.at(-1).blockCount++;
    else cells.push({ result, blockCount: 1 });
  }
  return cells.map(({ result, blockCount }) => setFlexGrow(createElement(`i.${result}`), blockCount));
}

export function renderBlockMap(stage, blockSize) {
  const blockResults = blockSize ? getBlockResults(stage, blockSize) : [];
  const summary = ["cached", "loaded", "bad", "computed"]
    .map((result) => [blockResults.filter((blockResult) => blockResult === result).length, result])
    .filter(([blockCount]) => blockCount > 0)
    .map(([blockCount, result]) => `${formatNumber(blockCount)} ${result}`)
    .concat(stage.isTruncated ? "more not recorded" : [])
    .join(", ");
  const blockMap = createElement(blockResults.length > maxCells ? "div.block-map.merged" : "div.block-map", renderCells(blockResults));
  setAccessibleLabel(blockMap, `${stage.worker}: ${summary || "no blocks yet"}`);
  return createElement("div.stage", createElement("span", stage.worker), blockMap, createElement("small", summary));
}
