// The selected speaker, run, filter and colour. They are kept in the URL's fragment, which the
// browser never sends to a server.
import { createLinkButton } from "./dom.js";

const parseFragment = () => new URLSearchParams(location.hash.slice(1));

export function getSelected(name) {
  return parseFragment().get(name) ?? "";
}

/** Merge `changes` into the selection. An empty value clears its entry. */
export function updateSelection(changes) {
  const selection = { ...Object.fromEntries(parseFragment()), ...changes };
  location.hash = new URLSearchParams(Object.entries(selection).filter(([, value]) => value));
}

export function createSpeakerLink(speaker) {
  return createLinkButton(speaker, () => updateSelection({ speaker }));
}
