// Playback of stored segments.
import { createRequestSequence, fetchBlob } from "./api.js";
import { createLinkButton, getElement } from "./dom.js";

const startAudioRequest = createRequestSequence();

export function createPlayButton(segmentId) {
  const button = createLinkButton("Listen", () => playSegment(segmentId));
  button.ariaLabel = `Listen to ${segmentId}`;
  return button;
}

async function playSegment(segmentId) {
  const isLatest = startAudioRequest();
  const blob = await fetchBlob("audio", { id: segmentId });
  if (!isLatest()) return;
  const audio = getElement("player-audio");
  URL.revokeObjectURL(audio.src);
  audio.src = URL.createObjectURL(blob);
  getElement("player-title").textContent = segmentId;
  getElement("player").hidden = false;
  await audio.play().catch(() => {}); // if autoplay is blocked, the element's controls still work
}
