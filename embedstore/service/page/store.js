// The store's summary and contents, and the controls that list its labels.
import { createTable, getElement, setOptions } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";

/** Show `store`, the response of /store. */
export function showStore(store) {
  getElement("store-name").textContent = store.store;
  getElement("store-summary").textContent = `${formatCount(store.speakers, "speaker")}, `
    + `${formatCount(store.segments, "segment")}, ${formatDuration(store.audio_seconds)} of audio.`;
  getElement("store-contents").replaceChildren(...renderContentTables(store));
  setOptions("colour-select", Object.keys(store.labels));
  getElement("class-select").replaceChildren(...createClassFilterOptions(store.labels));
}

function renderContentTables(store) {
  const labelColumns = [
    ["Label", ([name]) => name],
    ["Classes: segments (speakers)", ([, label]) => formatLabelValues(label)],
    ["Missing", ([, label]) => label.missing],
  ];
  const featureSetColumns = [
    ["Feature set", ({ id }) => (id === store.serving ? `${id} (served)` : id)],
    ["Precision", ({ precision }) => precision],
    ["Layers", ({ layers }) => `0-${layers - 1}`],
    ["Segments", ({ coverage }) => coverage.pooled ?? 0],
  ];
  const sourceColumns = [
    ["Source", ({ name }) => name],
    ["Kind", ({ corpus }) => corpus],
    ["Segments", ({ segments }) => segments],
  ];
  return [
    createTable(labelColumns, Object.entries(store.labels)),
    createTable(featureSetColumns, store.feature_sets),
    createTable(sourceColumns, store.sources),
  ];
}

function formatLabelValues({ classes, range, distinct }) {
  if (!classes) return range?.join(" to ") ?? `${distinct} values`;
  return Object.entries(classes)
    .map(([name, { segments, speakers }]) => `${name}: ${segments} (${speakers})`)
    .join(", ");
}

/** Return an option for each class of each label, whose value is a filter expression. */
function createClassFilterOptions(labels) {
  const options = [new Option("Everyone", "")];
  for (const [name, { classes }] of Object.entries(labels)) {
    for (const value of Object.keys(classes ?? {})) {
      options.push(new Option(`${name}: ${value}`, `${quoteText(name)} == ${quoteText(value)}`));
    }
  }
  return options;
}

/** Enclose `text` in a quotation mark that it does not contain, since filters have no escapes. */
function quoteText(text) {
  const quote = ["'", '"', "`"].find((character) => !text.includes(character));
  return quote && quote + text + quote;
}
