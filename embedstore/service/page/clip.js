// Audio input from a file or the microphone, and the prediction for it.
import { createElement, createTable, getElement, withErrorBanner } from "./dom.js";
import { formatValue } from "./format.js";

let recorder = null;
let isRecorderStarting = false;

/** Call `handleClip(file)` for each file that the user chooses, drops or records. */
export function bindClipInputs(handleClip) {
  const fileInput = getElement("file-input");
  getElement("choose-file").onclick = () => fileInput.click();
  fileInput.onchange = withErrorBanner(async () => {
    const [file] = fileInput.files;
    fileInput.value = ""; // otherwise choosing the same file again fires no change event
    if (file) await handleClip(file);
  });

  const dropZone = getElement("drop-zone");
  dropZone.ondragover = (event) => {
    event.preventDefault();
    dropZone.classList.add("drag-over");
  };
  dropZone.ondragleave = () => dropZone.classList.remove("drag-over");
  dropZone.ondrop = withErrorBanner(async (event) => {
    event.preventDefault();
    dropZone.classList.remove("drag-over");
    const [file] = event.dataTransfer.files;
    if (file) await handleClip(file);
  });

  getElement("record-button").onclick = withErrorBanner(async (event) => {
    const isDoubleClick = event.detail > 1;
    if (isRecorderStarting || isDoubleClick) return;
    if (recorder) {
      recorder.stop();
      return;
    }
    isRecorderStarting = true;
    try {
      await startRecording(handleClip);
    } finally {
      isRecorderStarting = false;
    }
  });
}

async function startRecording(handleClip) {
  if (!navigator.mediaDevices) throw new Error("Browsers record only on localhost or over HTTPS.");
  // The browser's signal processing would change the voice.
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const microphone = await navigator.mediaDevices.getUserMedia({ audio });
  recorder = new MediaRecorder(microphone);
  recorder.ondataavailable = withErrorBanner((event) => {
    for (const track of microphone.getTracks()) track.stop();
    recorder = null;
    getElement("record-button").textContent = "Record";
    return handleClip(new File([event.data], "the recording"));
  });
  recorder.start();
  getElement("record-button").textContent = "Stop";
}

/** Return the elements that show `result`, a response of /predict for `run`. */
export function renderPrediction(result, run) {
  const elements = [createElement("h3", `${result.target}: ${formatValue(result.prediction)}`)];
  if (result.warning) elements.push(createElement("p.warning", result.warning));
  if (result.evaluation?.warning) {
    elements.push(createElement("p.warning", result.evaluation.warning));
  }
  const probabilities = Object.entries(result.probabilities);
  if (probabilities.length) {
    const columns = [
      ["Class", ([label]) => label],
      ["Probability", ([, value]) => value.toFixed(2)],
      ["", ([, value]) => Object.assign(createElement("meter"), { value })],
    ];
    elements.push(createTable(columns, probabilities));
  }
  const skipped = result.skipped.map(({ start, end, reason }) =>
    `${formatValue(start)} to ${formatValue(end)} s (${reason})`);
  if (skipped.length) elements.push(createElement("p.warning", `Not scored: ${skipped.join("; ")}.`));
  if (result.notes.length) elements.push(createElement("p.hint", result.notes.join(" ")));
  let hint = `From the run ${run.name}.`;
  hint += ` ${result.evaluation?.summary ?? "It has no recorded score."}`;
  if (result.assumption) hint += ` ${result.assumption}`;
  if (result.threshold !== null) hint += ` Its threshold is ${result.threshold.toFixed(2)}.`;
  return [...elements, createElement("p.hint", hint), createElement("p.disclaimer", result.note)];
}
