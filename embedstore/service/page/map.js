// The scatter plot of speakers. Labels, lines and highlighted dots are drawn in an overlay.
import { createElement, createSvgElement, getElement } from "./dom.js";
import { formatLabels, formatValue } from "./format.js";
import { updateSelection } from "./selection.js";

const PALETTE = [
  "#2b6cb0", "#dd6b20", "#2f855a", "#c53030", "#805ad5", "#975a16",
  "#d53f8c", "#00a3c4", "#b7a400", "#1a365d", "#68d391", "#f6ad9b",
];
const FALLBACK_COLOUR = "#a0aec0";
const MAX_DISCRETE_NUMBERS = 5; // a numeric label with more values gets a gradient
const MAX_LABELLED_DOTS = 70;
const MAX_LABEL_LENGTH = 14;
const CHARACTER_WIDTH = 7.6; // pixels, as are the next two
const LABEL_HEIGHT = 12;
const MARGIN = 30;
const FOCUS_OFFSETS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };

const state = {
  speakers: [], // the records of /map
  colourLabel: "",
  matchingIds: null, // the Set of speakers that pass the filter, or null for all
  selectedId: "",
  neighbourIds: [],
};
let dotsById = new Map();
let width = 0;

/** Merge `changes` into `state`, and redraw. */
export function updateMap(changes) {
  Object.assign(state, changes);
  if (changes.speakers || width !== getElement("map").clientWidth) createDots();
  const colourScale = createColourScale();
  styleDots(colourScale);
  drawLegend(colourScale);
  drawOverlay();
}

function createDots() {
  const { speakers } = state;
  const map = getElement("map");
  width = map.clientWidth;
  const height = Math.min(width * 0.85, 420);
  const toX = createAxisScale(speakers.map((speaker) => speaker.x), width);
  const toY = createAxisScale(speakers.map((speaker) => speaker.y), height);
  const dots = speakers.map(({ speaker, labels, x, y }, index) => {
    const attributes = {
      class: "dot",
      cx: toX(x),
      cy: toY(y),
      r: speakers.length > 300 ? 4 : 8,
      role: "button",
      tabindex: index === 0 ? 0 : -1, // the whole map is one tab stop
    };
    const title = createSvgElement("title", {}, `${speaker} ${formatLabels(labels)}`);
    const dot = createSvgElement("circle", attributes, title);
    dot.addEventListener("click", () => updateSelection({ speaker }));
    dot.addEventListener("keydown", (event) => {
      if (event.key === "Enter" || event.key === " ") {
        event.preventDefault();
        updateSelection({ speaker });
      } else if (Object.hasOwn(FOCUS_OFFSETS, event.key)) {
        event.preventDefault();
        focusDot(dots.at((index + FOCUS_OFFSETS[event.key]) % dots.length));
      }
    });
    return dot;
  });
  dotsById = new Map(speakers.map(({ speaker }, index) => [speaker, dots[index]]));
  map.setAttribute("height", speakers.length ? height : 0);
  map.replaceChildren(...dots, createSvgElement("g", { class: "overlay" }));
}

/** Return a function that maps the range of `values` onto `size` pixels, within the margins. */
function createAxisScale(values, size) {
  const min = Math.min(...values);
  const range = Math.max(...values) - min;
  return (value) => MARGIN + (size - 2 * MARGIN) * (range ? (value - min) / range : 0.5);
}

function focusDot(targetDot) {
  for (const dot of dotsById.values()) dot.setAttribute("tabindex", dot === targetDot ? 0 : -1);
  targetDot.focus();
}

/** Return the speaker's value of the colour label: its mode or mean, if it varies. */
function getColourValue({ typical }) {
  return Object.hasOwn(typical, state.colourLabel) ? typical[state.colourLabel] : undefined;
}

function getGradientColour(fraction) {
  return `hsl(${265 - 215 * fraction} 70% ${28 + 24 * fraction}%)`;
}

function createColourScale() {
  const values = [...new Set(state.speakers.map(getColourValue))]
    .filter((value) => value !== undefined);
  const isNumeric = values.every((value) => typeof value === "number");
  values.sort(isNumeric ? (a, b) => a - b : undefined);
  const isGradient = isNumeric && values.length > MAX_DISCRETE_NUMBERS;
  const getColour = (value) => {
    if (value === undefined) return FALLBACK_COLOUR;
    if (isGradient) return getGradientColour((value - values[0]) / (values.at(-1) - values[0]));
    return PALETTE[values.indexOf(value)] ?? FALLBACK_COLOUR;
  };
  return { values, isNumeric, isGradient, getColour };
}

const matchesFilter = (speakerId) => state.matchingIds?.has(speakerId) ?? true;

function styleDots({ getColour }) {
  for (const record of state.speakers) {
    const dot = dotsById.get(record.speaker);
    dot.setAttribute("fill", getColour(getColourValue(record)));
    dot.classList.toggle("dimmed", !matchesFilter(record.speaker));
  }
}

function drawLegend({ values, isNumeric, isGradient, getColour }) {
  const { speakers, colourLabel } = state;
  const createSwatch = (selector, background) =>
    Object.assign(createElement(selector), { style: `background: ${background}` });
  const createItem = (colour, text) => createElement("li", createSwatch("i", colour), text);
  const items = [];
  if (isGradient) {
    const stops = [0, 0.25, 0.5, 0.75, 1].map(getGradientColour).join(",");
    const swatch = createSwatch("i.gradient", `linear-gradient(to right, ${stops})`);
    items.push(createElement("li", formatValue(values[0]), swatch, formatValue(values.at(-1))));
  } else {
    for (const value of values.slice(0, PALETTE.length)) {
      items.push(createItem(getColour(value), formatValue(value)));
    }
  }
  const usesFallback = (speaker) => getColour(getColourValue(speaker)) === FALLBACK_COLOUR;
  if (colourLabel && speakers.some(usesFallback)) {
    items.push(createItem(FALLBACK_COLOUR, "other or none"));
  }
  // `labels` has only the labels that are constant within the speaker.
  const hasVaryingValue = (speaker) =>
    getColourValue(speaker) !== undefined && !Object.hasOwn(speaker.labels, colourLabel);
  if (speakers.some(hasVaryingValue)) {
    const statistic = isNumeric ? "mean" : "most frequent";
    items.push(createElement("li.hint", `(each speaker's ${statistic})`));
  }
  getElement("legend").replaceChildren(...items);
}

function getDotCentre(speakerId) {
  return ["cx", "cy"].map((name) => Number(dotsById.get(speakerId).getAttribute(name)));
}

function drawOverlay() {
  const { selectedId } = state;
  const overlay = getElement("map").lastChild;
  overlay.replaceChildren();
  const highlightedIds = state.neighbourIds.filter((id) => dotsById.has(id));
  if (dotsById.has(selectedId)) {
    const [x1, y1] = getDotCentre(selectedId);
    for (const [x2, y2] of highlightedIds.map(getDotCentre)) {
      overlay.append(createSvgElement("line", { x1, y1, x2, y2 }));
    }
    highlightedIds.unshift(selectedId);
  }
  for (const id of highlightedIds.toReversed()) {
    const [cx, cy] = getDotCentre(id);
    const fill = dotsById.get(id).getAttribute("fill");
    const className = id === selectedId ? "selected" : "neighbour";
    overlay.append(createSvgElement("circle", { cx, cy, r: 9, fill, class: className }));
  }
  overlay.append(...createDotLabels(highlightedIds));
}

/**
 * Put each id on the first side of its dot where it overlaps no earlier label. If there is none,
 * a highlighted dot is labelled anyway, and any other is not.
 */
function createDotLabels(highlightedIds) {
  const matchingIds = [...dotsById.keys()].filter(matchesFilter);
  const otherIds = matchingIds.length <= MAX_LABELLED_DOTS ? matchingIds : [];
  const labels = [];
  const isFree = (candidate) => !labels.some((label) => isOverlapping(candidate, label));
  for (const id of new Set([...highlightedIds, ...otherIds])) {
    const [x, y] = getDotCentre(id);
    const text = id.length > MAX_LABEL_LENGTH ? `…${id.slice(1 - MAX_LABEL_LENGTH)}` : id;
    const textWidth = CHARACTER_WIDTH * text.length;
    const positions = [
      [x + 12, y + 4],
      [x - 12 - textWidth, y + 4],
      [x - textWidth / 2, y - 13],
      [x - textWidth / 2, y + 22],
    ];
    const candidates = positions
      .map(([left, baseline]) => ({ text, left, right: left + textWidth, baseline }))
      .filter(({ left, right }) => left >= 0 && right <= width);
    let label = candidates.find(isFree);
    if (highlightedIds.includes(id)) label ??= candidates[0];
    if (label) labels.push(label);
  }
  return labels.map(({ text, left, baseline }) =>
    createSvgElement("text", { x: left, y: baseline, "aria-hidden": true }, text));
}

function isOverlapping(first, second) {
  const isSameLine = Math.abs(first.baseline - second.baseline) <= LABEL_HEIGHT;
  return isSameLine && first.left <= second.right && second.left <= first.right;
}

// The form has the map's width. The map is not observed, because redrawing changes its height.
new ResizeObserver(() => {
  if (state.speakers.length) updateMap({});
}).observe(getElement("search-form"));
