// One speaker's recordings and segments, with a run's predictions along each recording.
import { fetchJson, getProbability, getRunPath } from "./api.js";
import { createElement, createSvgElement, createTable, getElement } from "./dom.js";
import { describePredictions, formatCount, formatLabels, formatValue } from "./format.js";
import { createPlayButton } from "./player.js";

const MAX_SEGMENTS = 5000;
const MAX_EXPANDED_SEGMENTS = 12; // with more, each recording's table starts collapsed

/** Fetch the segments of `speaker` and their predictions by `run`, and return their elements. */
export async function renderSpeaker(speaker, run, canPlayAudio) {
  const [{ total, segments }, { predictions }] = await Promise.all([
    fetchJson("segments", { speaker, limit: MAX_SEGMENTS }),
    run?.finished ? fetchJson(getRunPath(run, "predictions"), { speaker }) : { predictions: [] },
  ]);
  const predictionsById = new Map(predictions.map((row) => [row.id, row]));
  const recordings = [...Map.groupBy(segments, (segment) => segment.recording).values()];
  const speakerLabels = findCommonLabels(segments);

  const hints = [
    `${formatCount(recordings.length, "recording")}, ${formatCount(total, "segment")}.`,
  ];
  if (total > segments.length) hints.push(`The first ${MAX_SEGMENTS} are shown.`);
  if (predictions.length) {
    hints.push(`The predictions are those of ${run.name}.`, describePredictions(run));
  }
  if (!canPlayAudio) hints.push("To listen, start the server with --audio.");
  const elements = [
    createElement("h2", `Speaker ${speaker}`),
    createElement("p", formatLabels(speakerLabels)),
    createElement("p.hint", hints.join(" ")),
  ];

  const isSegmented = recordings.length < segments.length;
  const tableOptions = { isSegmented, predictionsById, canPlayAudio };
  if (!isSegmented) return [...elements, renderSegmentTable(segments, speakerLabels, tableOptions)];
  for (const recordingSegments of recordings) {
    const recordingLabels = findCommonLabels(recordingSegments);
    elements.push(
      createElement("h3", recordingSegments[0].id.replace(/#[^#]*$/, "")),
      createElement("p", formatLabels(omitLabels(recordingLabels, speakerLabels))),
    );
    const scoredSegments = recordingSegments.filter(({ id }) => predictionsById.has(id));
    if (scoredSegments.length > 1) {
      elements.push(...renderTimeline(scoredSegments, predictionsById, run));
    }
    const details = createElement(
      "details",
      createElement("summary", formatCount(recordingSegments.length, "segment")),
      renderSegmentTable(recordingSegments, recordingLabels, tableOptions),
    );
    details.open = segments.length <= MAX_EXPANDED_SEGMENTS;
    elements.push(details);
  }
  return elements;
}

function renderSegmentTable(segments, commonLabels, options) {
  const { isSegmented, predictionsById, canPlayAudio } = options;
  const formatTimes = ({ start, end }) => `${start.toFixed(1)} to ${end.toFixed(1)} s`;
  const columns = [
    ["Segment", (segment) => (isSegmented ? formatTimes(segment) : segment.id)],
    ["Labels", ({ labels }) => formatLabels(omitLabels(labels, commonLabels))],
  ];
  if (predictionsById.size) {
    columns.push(["Predicted", ({ id }) => formatValue(predictionsById.get(id)?.prediction) ?? ""]);
  }
  if (canPlayAudio) columns.push(["", ({ id }) => createPlayButton(id)]);
  return createTable(columns, segments);
}

/** Return the labels that have the same value in all of `segments`. */
function findCommonLabels(segments) {
  const isCommon = ([name, value]) => segments.every(({ labels }) => labels[name] === value);
  return Object.fromEntries(Object.entries(segments[0]?.labels ?? {}).filter(isCommon));
}

function omitLabels(labels, omittedLabels) {
  const isKept = ([name]) => !Object.hasOwn(omittedLabels, name);
  return Object.fromEntries(Object.entries(labels).filter(isKept));
}

/** Plot the truth and the prediction of one recording's `segments` over time. */
function renderTimeline(segments, predictionsById, run) {
  const hasClasses = run.classes.length > 0;
  const positiveClass = run.classes[run.positive];
  const points = segments.map(({ id, start, end }) => {
    const row = predictionsById.get(id);
    if (!hasClasses) return { start, end, truth: row.truth, prediction: row.prediction };
    const plottedClass = positiveClass ?? row.truth;
    const truth = Number(row.truth === plottedClass);
    return { start, end, truth, prediction: getProbability(row, plottedClass) };
  });
  // All of a speaker's recordings share one vertical range.
  const values = hasClasses
    ? [0, 1]
    : [...predictionsById.values()].flatMap((row) => [row.truth, row.prediction]);
  const minValue = Math.min(...values);
  const maxValue = Math.max(...values);
  const valueRange = maxValue - minValue;
  const endSeconds = Math.max(...segments.map((segment) => segment.end));
  const width = Math.min(getElement("content").clientWidth - 36, 760);
  const toX = (seconds) => 44 + ((width - 52) * seconds) / endSeconds;
  const toY = (value) => 90 - 80 * (valueRange > 0 ? (value - minValue) / valueRange : 0.5);
  const createSeries = (name) =>
    points.map((point) => {
      const y = toY(point[name]);
      const attributes = { class: name, x1: toX(point.start), x2: toX(point.end), y1: y, y2: y };
      return createSvgElement("line", attributes);
    });
  const createTick = (text, x, y, anchor) =>
    createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  const quantity = hasClasses
    ? `the probability of ${positiveClass ?? "the true class"}`
    : run.target;
  const axisPath = `M ${toX(0) - 4} 4 V 97 H ${toX(endSeconds)}`;
  const chart = createSvgElement(
    "svg",
    { class: "timeline", width, height: 116, role: "img", "aria-label": `${quantity} over time` },
    createSvgElement("path", { class: "axis", fill: "none", d: axisPath }),
    createTick(formatValue(minValue), 36, toY(minValue) + 4, "end"),
    createTick(formatValue(maxValue), 36, toY(maxValue) + 4, "end"),
    createTick("0 s", toX(0), 112, "start"),
    createTick(`${Math.round(endSeconds)} s`, toX(endSeconds), 112, "end"),
    ...createSeries("truth"),
    ...createSeries("prediction"),
  );
  const hint = `Blue is each segment's prediction (${quantity}), and dashed orange is the truth.`;
  return [chart, createElement("p.hint", hint)];
}
