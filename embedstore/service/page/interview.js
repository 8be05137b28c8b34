// The inputs that say who speaks when in a clip: a sample of the interviewer, or a turn file.
import { getElement } from "./dom.js";

let areTurnsUsed = false;

/** Call `handleChange()` whenever the user changes who is said to speak in the clip. */
export function bindInterviewInputs(handleChange) {
  const bindInput = (id, update = () => {}) => {
    getElement(id).onchange = () => {
      update();
      updateControls();
      return handleChange();
    };
  };
  // The sample and the turn file are alternatives, so choosing one removes the other.
  bindInput("interviewer-input", () => clearFiles("turns-input"));
  bindInput("turns-input", () => {
    areTurnsUsed = false;
    clearFiles("interviewer-input");
  });
  bindInput("turn-speaker-input");
  bindInput("single-speaker");
}

export function showInterviewInputs(isVisible) {
  getElement("interview-inputs").hidden = !isVisible;
  updateControls();
}

/** Remove a turn file that was sent with an earlier clip. A sample suits any number of clips. */
export function clearUsedTurns() {
  if (areTurnsUsed) clearFiles("turns-input");
  areTurnsUsed = false;
  updateControls();
}

/** Return the `query` and `body` for /predict, or null if `clip` is not given as an interview. */
export function buildInterviewRequest(clip) {
  const { hidden, disabled } = getElement("interview-inputs");
  const samples = [...getElement("interviewer-input").files];
  const [turnFile] = getElement("turns-input").files;
  if (hidden || disabled || !(turnFile || samples.length)) return null;
  const body = new FormData();
  body.append("file", clip);
  for (const sample of samples) body.append("interviewer", sample);
  if (!turnFile) return { query: {}, body };
  body.append("turns", turnFile);
  areTurnsUsed = true;
  return { query: { speaker: getElement("turn-speaker-input").value.trim() }, body };
}

function clearFiles(id) {
  getElement(id).value = "";
}

function updateControls() {
  getElement("interview-inputs").disabled = getElement("single-speaker").checked;
  getElement("turn-speaker-field").hidden = !getElement("turns-input").files.length;
}
