// A run's summary, its report, and its worst errors.
import { createRequestSequence, fetchBlob, fetchJson, getProbability, getRunPath } from "./api.js";
import { createElement, createTable, getElement } from "./dom.js";
import { describePredictions, formatValue } from "./format.js";
import { createPlayButton } from "./player.js";
import { createSpeakerLink } from "./selection.js";

const startErrorsRequest = createRequestSequence();

/** Show `run`, which is undefined if the store has none. */
export async function showRun(run, canPlayAudio) {
  const isLatest = startErrorsRequest();
  getElement("open-report").hidden = !run?.finished;
  getElement("save-report").hidden = !run?.finished;
  // If the score may be inflated, the summary's second sentence says so.
  const hasWarning = run?.confounds?.length || run?.split === "segment";
  const paragraphs = (run?.summary ?? []).map((sentence, index) =>
    createElement(hasWarning && index === 1 ? "p.warning" : "p", sentence));
  getElement("run-summary").replaceChildren(...paragraphs);
  getElement("worst-errors").replaceChildren();
  if (!run?.finished) return;
  const { errors } = await fetchJson(getRunPath(run, "errors"));
  if (!isLatest()) return;
  getElement("worst-errors").replaceChildren(
    createElement("h3", "Worst errors"),
    ...renderErrors(errors, run, canPlayAudio),
  );
}

function renderErrors(errors, run, canPlayAudio) {
  if (!errors.length) return [createElement("p", "It made none.")];
  const formatPrediction = (row) => {
    if (!run.classes.length) return formatValue(row.prediction);
    return `${row.prediction} (${getProbability(row, row.prediction).toFixed(2)})`;
  };
  const columns = [
    ["Speaker", (row) => createSpeakerLink(row.speaker)],
    ["Truth", (row) => formatValue(row.truth)],
    ["Predicted", formatPrediction],
    ["Worst segment", (row) => row.segment],
  ];
  if (run.classes.length && run.repeats > 1) {
    columns.splice(3, 0, ["Repeats wrong", (row) => `${row.wrong_repeats} of ${run.repeats}`]);
  }
  if (canPlayAudio) columns.push(["", (row) => createPlayButton(row.segment)]);
  return [createTable(columns, errors), createElement("p.hint", describePredictions(run))];
}

/** Return an object URL for the report, because a plain link could not send the token. */
async function fetchReportUrl(run) {
  return URL.createObjectURL(await fetchBlob(getRunPath(run, "report")));
}

export async function openReport(run) {
  const tab = window.open(); // before any await: browsers allow it only directly after a click
  if (!tab) {
    throw new Error("The browser did not open a new tab. Allow pop-ups, or save the report.");
  }
  try {
    tab.location = await fetchReportUrl(run);
  } catch (error) {
    tab.close();
    throw error;
  }
}

export async function saveReport(run) {
  const link = createElement("a");
  link.href = await fetchReportUrl(run);
  link.download = `${run.name}.html`;
  link.click();
}
