// The results of a search, compared with the scores of speaker pairs in this store.
import { fetchJson } from "./api.js";
import { createElement, createSvgElement, createTable, getElement } from "./dom.js";
import { formatLabels } from "./format.js";
import { updateMap } from "./map.js";
import { createSpeakerLink } from "./selection.js";

const SCORE_HINT = "A score is a cosine similarity, and higher is more alike.";

let distributionPromise = null;

export function clearNeighbours(...placeholder) {
  getElement("neighbours").replaceChildren(...placeholder);
  updateMap({ selectedId: "", neighbourIds: [] });
}

/**
 * Show `neighbours` at once, and the score distribution when it arrives. `querySpeaker` is empty
 * for a search by clip.
 */
export async function showNeighbours(title, neighbours, querySpeaker) {
  const rows = neighbours.map((neighbour) => ({ ...neighbour, matchCell: createElement("span") }));
  const columns = [
    ["Speaker", (row) => (row.speaker ? createSpeakerLink(row.speaker) : row.id)],
    ["Score", (row) => row.score.toFixed(2)],
    ["Sounds", (row) => row.matchCell],
    ["Labels", (row) => formatLabels(row.labels)],
  ];
  const footer = createElement("div");
  const table = createTable(columns, rows);
  getElement("neighbours").replaceChildren(createElement("h3", title), table, footer);
  updateMap({ selectedId: querySpeaker, neighbourIds: rows.map((row) => row.speaker) });

  // `same` and `different` each have the percentiles 0 to 100.
  const percentiles = (await fetchScoreDistribution())?.[querySpeaker ? "speaker" : "clip"];
  if (!(percentiles?.same.length && percentiles.different.length)) {
    footer.append(createElement("p.hint", `${SCORE_HINT} To say what is high, the store needs `
      + "several speakers with several segments each."));
    return;
  }
  for (const row of rows) row.matchCell.append(classifyScore(row.score, percentiles));
  const scores = rows.map((row) => row.score);
  const formatRank = (values) =>
    `${Math.max(values.findLastIndex((value) => value < scores[0]), 0)}%`;
  const hint = `${SCORE_HINT} The black lines are these scores. The bars are those of pairs in `
    + "this store: thick for the middle half, and thin for all. The best score is above "
    + `${formatRank(percentiles.different)} of pairs of different speakers, and above `
    + `${formatRank(percentiles.same)} of pairs of the same speaker.`;
  footer.append(renderScoreChart(scores, percentiles), createElement("p.hint", hint));
}

/** Resolve to the cached distribution, or to null if the request fails. The next call retries. */
function fetchScoreDistribution() {
  distributionPromise ??= fetchJson("similar/guide").catch(() => {
    distributionPromise = null;
    return null;
  });
  return distributionPromise;
}

function classifyScore(score, { same, different }) {
  const fitsSameSpeaker = score >= same[1];
  const fitsDifferentSpeakers = score <= different[100];
  if (fitsSameSpeaker === fitsDifferentSpeakers) return "unclear";
  return fitsSameSpeaker ? "the same" : "different";
}

function renderScoreChart(scores, { same, different }) {
  const width = Math.min(getElement("neighbours").clientWidth, 460);
  const minScore = Math.min(0, different[0], same[0], ...scores);
  const toX = (score) => 12 + ((width - 24) * (score - minScore)) / (1 - minScore);
  const createBar = (className, fromScore, toScore, y, thickness) =>
    createSvgElement("line", {
      class: className, x1: toX(fromScore), x2: toX(toScore), y1: y, y2: y,
      "stroke-width": thickness,
    });
  const createMarker = (score, y) =>
    createSvgElement("line", {
      class: "score-marker", x1: toX(score), x2: toX(score), y1: y - 7, y2: y + 7,
    });
  const createBoxPlot = (title, percentiles, y) => [
    createSvgElement("text", { x: Math.min(toX(percentiles[0]), width - 115), y: y - 10 }, title),
    createBar("percentile-range", percentiles[0], percentiles[100], y, 2),
    createBar("percentile-range", percentiles[25], percentiles[75], y, 12),
    ...scores.map((score) => createMarker(score, y)),
  ];
  const createTick = (score) =>
    createSvgElement("text", { x: toX(score), y: 94, "text-anchor": "middle" }, score);
  return createSvgElement(
    "svg",
    { width, height: 100, "aria-hidden": true },
    ...createBoxPlot("Different speakers", different, 26),
    ...createBoxPlot("The same speaker", same, 62),
    createBar("axis", minScore, 1, 78, 1),
    ...[0, 0.5, 1].map(createTick),
  );
}
