// The review page. It has no imports, since the snapshot inlines it. Names enter it only as text,
// and a decision is shown only from the server's response, which is read back from the disk.

const PAGE_SIZE = 25;
const MAX_TIMELINE_LEVEL = 9;
const TOKEN_KEY = "review-token"; // in sessionStorage, so that a reload keeps it
const EDIT_LABELS = { unchanged: "", swapped: "Roles swapped.", edited: "Edited by hand." };

const select = (selector, parent = document) => parent.querySelector(selector);
const cloneTemplate = (id) => select(id).content.firstElementChild.cloneNode(true);
const snapshot = JSON.parse(select("#snapshot")?.textContent ?? "null");
const audio = select("audio");

let recordings = [];
let matches = []; // fixed until the filters change, so that a click does not move the list
let firstIndex = 0;
let playingButton = null;

async function sendRequest(path, method = "GET") {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` };
  const response = await fetch(path, { method, headers }).catch(() => {
    throw new Error("The server did not respond. Is `embedstore review` still running?");
  });
  if (response.status === 401) throw new Error("Open the address that `embedstore review` printed.");
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({}));
    throw new Error(typeof detail === "string" ? detail : response.statusText);
  }
  return response;
}

function formatTime(seconds) {
  const total = Math.round(seconds);
  return `${Math.floor(total / 60)}:${String(total % 60).padStart(2, "0")}`;
}

function stopPlayback() {
  audio.pause();
  audio.ontimeupdate = audio.onended = null;
  if (audio.src.startsWith("blob:")) URL.revokeObjectURL(audio.src);
  playingButton?.setAttribute("aria-pressed", false);
  playingButton = null;
}

function requestPreview({ id, version }, { role }) {
  return sendRequest(`recordings/${id}/preview?${new URLSearchParams({ role, version })}`);
}

/** Play `excerpts` of the recording itself, since the snapshot has no server to cut them. */
async function playExcerpts(url, excerpts) {
  const remaining = [...excerpts];
  audio.src = url;
  audio.currentTime = remaining[0][0];
  audio.ontimeupdate = () => {
    if (audio.currentTime < remaining[0][1] - 0.25) return; // the event fires every 0.25 s
    remaining.shift();
    if (remaining.length) audio.currentTime = remaining[0][0];
    else stopPlayback();
  };
  await audio.play().catch((error) => {
    if (error.name === "AbortError") return;
    throw new Error(`This browser cannot find or play the recording. Run ${snapshot.command}`);
  });
}

async function togglePlayback(button, recording, speaker) {
  const wasPlaying = button === playingButton;
  stopPlayback();
  if (wasPlaying) return;
  playingButton = button;
  button.setAttribute("aria-pressed", true);
  audio.onended = stopPlayback;
  if (snapshot) return playExcerpts(recording.url, speaker.excerpts);
  const blob = await (await requestPreview(recording, speaker)).blob();
  if (button !== playingButton) return;
  audio.src = URL.createObjectURL(blob);
  audio.play().catch(() => {}); // rejected if another click interrupts it
  // A long recording takes seconds to decode, so the server prepares the next one meanwhile.
  const next = matches[matches.indexOf(recording) + 1];
  if (next?.speakers.length) requestPreview(next, next.speakers[0]).catch(() => {});
}

function renderSpeaker(recording, speaker, section) {
  const row = cloneTemplate("#speaker");
  row.dataset.role = speaker.role;
  const total = recording.speakers.reduce((sum, { seconds }) => sum + seconds, 0);
  const percent = Math.round((100 * speaker.seconds) / (total || 1));
  const button = select("button", row);
  button.textContent = `Play ${speaker.role}: ${formatTime(speaker.seconds)}, ${percent}%`;
  button.disabled = !speaker.excerpts.length;
  button.onclick = () =>
    togglePlayback(button, recording, speaker).catch((error) => {
      stopPlayback();
      select("[role=alert]", section).textContent = error.message;
    });
  const bars = [...speaker.timeline].map(
    (level, index) => `M${index} ${MAX_TIMELINE_LEVEL}v-${level}h1v${level}z`,
  );
  select("svg", row).setAttribute("viewBox", `0 0 ${bars.length} ${MAX_TIMELINE_LEVEL}`);
  select("path", row).setAttribute("d", bars.join(""));
  return row;
}

/** Return the `[action, label]` of each button of `recording`. */
function listActions({ is_excluded, edit_status, speakers }) {
  if (is_excluded) return [["include", "Include again"]];
  const swapLabel = edit_status === "swapped" ? "Undo swap" : "Swap roles";
  return [
    speakers.some(({ role }) => role === "interviewer") && ["swap", swapLabel],
    ["exclude", "Exclude"],
    edit_status === "edited" && ["reset", "Discard edits"],
  ].filter(Boolean);
}

async function saveAction(recording, action, section) {
  if (action === "reset" && !confirm("Discard the edits? This cannot be undone.")) return;
  stopPlayback();
  for (const button of section.querySelectorAll("button")) button.disabled = true;
  select(".status", section).textContent = "Saving…";
  const path = `recordings/${recording.id}`;
  const updateFrom = async (request) => Object.assign(recording, await (await request).json());
  try {
    await updateFrom(sendRequest(`${path}/${action}?version=${recording.version}`, "POST"));
    recording.error = "";
  } catch (error) {
    recording.error = `Not saved. ${error.message}`;
    await updateFrom(sendRequest(path)).catch(() => {});
  }
  // The page may have been turned meanwhile, and an error must not go unseen.
  const current = select(`section[data-id="${recording.id}"]`);
  if (current) {
    const replacement = renderRecording(recording, !recording.error);
    current.replaceWith(replacement);
    const button = select(`.${action}`, replacement) ?? select(".buttons button", replacement);
    button.focus({ preventScroll: true });
  } else if (recording.error) {
    alert(`${recording.name}: ${recording.error}`);
  }
}

function renderRecording(recording, isJustSaved = false) {
  const section = cloneTemplate("#recording");
  section.dataset.id = recording.id;
  section.classList.toggle("excluded", recording.is_excluded);
  select("h2", section).textContent = recording.name;
  select(".summary", section).textContent =
    `Duration ${formatTime(recording.seconds)}, ` +
    `confidence ${Math.round(100 * recording.confidence)}%`;
  const rows = recording.speakers.map((speaker) => renderSpeaker(recording, speaker, section));
  select(".speakers", section).append(...rows);
  const status = select(".status", section);
  const label = recording.is_excluded ? "Excluded." : EDIT_LABELS[recording.edit_status];
  status.textContent = isJustSaved ? `${label} Saved.` : label;
  select("[role=alert]", section).textContent = recording.error || recording.problem;
  for (const [action, text] of snapshot ? [] : listActions(recording)) {
    const button = document.createElement("button");
    button.className = action;
    button.textContent = text;
    // The second click of a double click would land on the button that undoes the first.
    button.onclick = ({ detail }) => detail > 1 || saveAction(recording, action, section);
    status.before(button);
  }
  return section;
}

function showPage(index) {
  stopPlayback();
  firstIndex = index;
  const visible = matches.slice(index, index + PAGE_SIZE);
  const endIndex = index + visible.length;
  select("main").replaceChildren(...visible.map((recording) => renderRecording(recording)));
  select("#range").textContent = visible.length
    ? `${index + 1} to ${endIndex} of ${matches.length.toLocaleString("en")}`
    : "No recordings.";
  select("#previous").disabled = index === 0;
  select("#next").disabled = endIndex >= matches.length;
}

function turnPage(step) {
  showPage(firstIndex + step * PAGE_SIZE);
  select("nav").scrollIntoView();
}

function applyFilters() {
  const query = select("#search").value.normalize().toLowerCase();
  const filter = select("#filter").value;
  matches = recordings.filter(
    ({ name, edit_status, is_excluded }) =>
      name.normalize().toLowerCase().includes(query) &&
      ["all", edit_status, is_excluded && "excluded"].includes(filter),
  );
  if (select("#order").value === "confidence") matches.sort((a, b) => a.confidence - b.confidence);
  showPage(0);
}

function showSkipped(skipped) {
  select("#skipped").hidden = !skipped.length;
  select("#skipped").open = skipped.length <= 10;
  select("#skipped summary").textContent = `Skipped: ${skipped.length}`;
  for (const { path, reason } of skipped) {
    const item = document.createElement("li");
    item.textContent = `${path}: ${reason}.`;
    select("#skipped ul").append(item);
  }
}

async function loadPage() {
  const token = new URLSearchParams(location.search).get("token");
  if (token && !snapshot) {
    sessionStorage.setItem(TOKEN_KEY, token);
    history.replaceState(null, "", location.pathname);
  }
  select("#range").textContent = "Loading…";
  const listing = snapshot ?? (await (await sendRequest("recordings")).json());
  select(snapshot ? "#read-only" : "#writable").hidden = false;
  select("#command").textContent = snapshot?.command;
  recordings = listing.recordings;
  showSkipped(listing.skipped);
  select("#search").oninput = select("#filter").onchange = select("#order").onchange = applyFilters;
  select("#previous").onclick = () => turnPage(-1);
  select("#next").onclick = () => turnPage(1);
  applyFilters();
}

loadPage().catch((error) => {
  select("#range").textContent = "";
  select("#page-error").textContent = error.message;
});
