// The entry point. The URL is the page's state: controls only change the selection in it, and
// `renderSelection` updates the views.
import { adoptUrlToken, createRequestSequence, fetchJson, saveToken } from "./api.js";
import { bindClipInputs, renderPrediction } from "./clip.js";
import {
  createElement, getElement, scrollIntoViewIfNeeded, setOptions, withErrorBanner,
} from "./dom.js";
import { formatCount } from "./format.js";
import {
  bindInterviewInputs, buildInterviewRequest, clearUsedTurns, showInterviewInputs,
} from "./interview.js";
import { updateMap } from "./map.js";
import { clearNeighbours, showNeighbours } from "./neighbours.js";
import { openReport, saveReport, showRun } from "./runs.js";
import { createSpeakerLink, getSelected, updateSelection } from "./selection.js";
import { renderSpeaker } from "./speaker.js";
import { showStore } from "./store.js";

const MAX_LISTED_SPEAKERS = 12;
// The parts of server errors that name parameters, and the controls behind those parameters.
const ADVICE_REPLACEMENTS = [
  [/pass `single_speaker=true`.*/, "tick the box that says so."],
  [/Provide [^.]*`interviewer`[^.]*\./, "Choose a sample of the interviewer, or a turn file."],
  [/Choose with `speaker=NAME`.*/, "Type one of them under “Whose turns”."],
];

const startSearchRequest = createRequestSequence();
const startListRequest = createRequestSequence();
const startSpeakerRequest = createRequestSequence();
let store = null;
let runs = [];
let currentClip = null;
let renderedSelection = {};

const getSelectedRun = () => runs.find((run) => run.name === getSelected("run")) ?? runs[0];

/** Update the views whose part of the selection has changed. */
async function renderSelection() {
  if (!store) return;
  const run = getSelectedRun();
  const speaker = getSelected("speaker");
  const where = getSelected("where");
  const hasRunChanged = run !== renderedSelection.run;
  const hasSpeakerChanged = speaker !== renderedSelection.speaker;
  const hasFilterChanged = where !== renderedSelection.where;
  renderedSelection = { run, speaker, where };

  applyColourLabel(run);
  const updates = [];
  if (hasFilterChanged) {
    getElement("class-select").value = where;
    getElement("filter-input").value = where;
    updates.push(showMatchingSpeakers());
  }
  if (hasRunChanged) {
    showPredictionOptions(run);
    updates.push(showRun(run, store.audio));
  }
  if (hasSpeakerChanged && (speaker || !currentClip)) {
    updates.push(searchBySpeaker(speaker));
  } else if (hasRunChanged && currentClip) {
    updates.push(analyseClip(currentClip));
  }
  if (hasSpeakerChanged || hasRunChanged) updates.push(showSpeaker(speaker, run));
  await Promise.all(updates);
}

/** Colour the map by the selected label, or else by the run's target or the first label. */
function applyColourLabel(run) {
  const candidates = [getSelected("colour"), run?.target, ...Object.keys(store.labels)];
  const select = getElement("colour-select");
  select.value = candidates.find((name) => Object.hasOwn(store.labels, name));
  updateMap({ colourLabel: select.value });
}

function showPredictionOptions(run) {
  const tasks = run?.tasks ?? [];
  getElement("run-select").value = run?.name;
  getElement("prediction-options").hidden = !run?.predicts;
  setOptions("task-select", tasks);
  getElement("task-field").hidden = !tasks.length;
  showInterviewInputs(Boolean(run?.needs_turns));
}

/** List the speakers that match the typed id and the filter, and return their ids. */
async function showMatchingSpeakers() {
  const isLatest = startListRequest();
  const find = getElement("speaker-input").value.trim();
  const where = getSelected("where");
  const list = getElement("speaker-matches");
  const { total, speakers } = await fetchJson("speakers", { find, where, limit: 10000 })
    .catch((error) => {
      list.replaceChildren();
      updateMap({ matchingIds: null });
      throw error;
    });
  if (!isLatest()) return [];
  const ids = speakers.map((row) => row.speaker);
  list.replaceChildren(
    `${formatCount(total, "speaker")}${total ? ": " : "."}`,
    ...ids.slice(0, MAX_LISTED_SPEAKERS).map(createSpeakerLink),
    total > MAX_LISTED_SPEAKERS ? "and more" : "",
  );
  updateMap({ matchingIds: find || where ? new Set(ids) : null });
  return ids;
}

async function searchBySpeaker(speaker) {
  const isLatest = startSearchRequest();
  currentClip = null;
  getElement("clip-status").textContent = "Drop an audio file here. It is not kept.";
  getElement("prediction").replaceChildren();
  clearNeighbours();
  if (!speaker) return;
  const { neighbours } = await fetchJson("similar", { speaker });
  if (!isLatest()) return;
  const scoreChartPromise = showNeighbours(`Nearest to ${speaker}`, neighbours, speaker);
  scrollIntoViewIfNeeded(getElement("results"));
  await scoreChartPromise;
}

async function showSpeaker(speaker, run) {
  const isLatest = startSpeakerRequest();
  const section = getElement("speaker-details");
  section.hidden = true;
  const elements = speaker ? await renderSpeaker(speaker, run, store.audio) : [];
  if (!isLatest()) return;
  section.replaceChildren(...elements);
  section.hidden = !speaker;
}

/** Show the neighbours of `file`, and the selected run's prediction for it. */
async function analyseClip(file) {
  const isLatest = startSearchRequest();
  const run = getSelectedRun();
  if (file !== currentClip) clearUsedTurns();
  currentClip = file;
  if (getSelected("speaker")) updateSelection({ speaker: "" });
  getElement("clip-status").textContent = `Your clip: ${file.name}`;
  getElement("prediction").replaceChildren();
  const interview = buildInterviewRequest(file);
  if (interview) {
    // The neighbours of a recording with two voices would be those of neither.
    clearNeighbours(createElement("p", "Scoring the interview…"));
    await showPrediction(run, interview, isLatest).finally(() => {
      if (isLatest()) clearNeighbours();
    });
    scrollIntoViewIfNeeded(getElement("results"));
    return;
  }
  clearNeighbours(createElement("p", "Encoding…"));
  const { neighbours } = await fetchJson("similar", { segments: !store.speakers }, file)
    .finally(() => {
      if (isLatest()) clearNeighbours();
    });
  if (!isLatest()) return;
  const scoreChartPromise = showNeighbours(`Nearest to ${file.name}`, neighbours, "");
  scrollIntoViewIfNeeded(getElement("results"));
  if (run?.predicts) await showPrediction(run, { query: {}, body: file }, isLatest);
  await scoreChartPromise;
}

/** Post `request` to /predict, and show the result if `isLatest()` still holds. */
async function showPrediction(run, request, isLatest) {
  const query = {
    ...request.query,
    run: run.name,
    single_speaker: getElement("single-speaker").checked,
    task: getElement("task-select").value,
  };
  try {
    const result = await fetchJson("predict", query, request.body);
    if (isLatest()) getElement("prediction").replaceChildren(...renderPrediction(result, run));
  } catch (error) {
    if (!isLatest()) return;
    const replaceAdvice = (message, [pattern, advice]) => message.replace(pattern, advice);
    throw new Error(ADVICE_REPLACEMENTS.reduce(replaceAdvice, error.message));
  }
}

async function loadPage() {
  store = await fetchJson("store");
  getElement("login-form").hidden = true;
  getElement("content").hidden = false;
  showStore(store);
  runs = (await fetchJson("runs")).runs.toReversed();
  setOptions("run-select", runs.map((run) => run.name));
  getElement("runs").hidden = runs.length === 0;
  getElement("no-runs").hidden = runs.length > 0;
  const { speakers } = await fetchJson("map").catch((error) => {
    getElement("map-hint").textContent = `There is no map. ${error.message}`;
    return { speakers: [] };
  });
  updateMap({ speakers });
  renderedSelection = {};
  await renderSelection();
}

/** On Enter in the id field, select the only match, or else the exact one. */
async function submitSearch(event) {
  event.preventDefault();
  const input = getElement("speaker-input");
  if (document.activeElement !== input) return;
  const typedId = input.value.trim();
  const ids = await showMatchingSpeakers();
  if (ids.length === 1) updateSelection({ speaker: ids[0] });
  else if (ids.includes(typedId)) updateSelection({ speaker: typedId });
}

async function submitToken(event) {
  event.preventDefault();
  const input = getElement("token-input");
  saveToken(input.value);
  input.value = "";
  await loadPage();
}

function bindControls() {
  getElement("colour-select").onchange = ({ target }) => updateSelection({ colour: target.value });
  getElement("class-select").onchange = ({ target }) => updateSelection({ where: target.value });
  getElement("run-select").onchange = ({ target }) => updateSelection({ run: target.value });
  getElement("filter-input").onchange = ({ target }) =>
    updateSelection({ where: target.value.trim() });
  getElement("speaker-input").oninput = withErrorBanner(showMatchingSpeakers);
  getElement("search-form").onsubmit = withErrorBanner(submitSearch);
  getElement("login-form").onsubmit = withErrorBanner(submitToken);
  const analyseAgain = withErrorBanner(() => currentClip && analyseClip(currentClip));
  getElement("task-select").onchange = analyseAgain;
  bindInterviewInputs(analyseAgain);
  getElement("open-report").onclick = withErrorBanner(() => openReport(getSelectedRun()));
  getElement("save-report").onclick = withErrorBanner(() => saveReport(getSelectedRun()));
  getElement("dismiss-error").onclick = () => {
    getElement("error-banner").hidden = true;
  };
  bindClipInputs(analyseClip);
  addEventListener("hashchange", withErrorBanner(renderSelection));
}

adoptUrlToken();
bindControls();
withErrorBanner(loadPage)();
