// Requests to the service.
import { getElement } from "./dom.js";

const TOKEN_KEY = "token"; // in sessionStorage, so it lasts as long as the tab

export function saveToken(token) {
  // A header can contain only ASCII, and so does every valid token.
  sessionStorage.setItem(TOKEN_KEY, token.replace(/[^ -~]/g, "?"));
}

/** Move the token from the URL that the server printed, so that a copied link does not have it. */
export function adoptUrlToken() {
  const token = new URLSearchParams(location.search).get("token");
  if (!token) return;
  saveToken(token);
  history.replaceState(null, "", location.pathname + location.hash);
}

/** GET `path`, or POST `body` to it. Empty `query` values are omitted. Throws on any failure. */
async function sendRequest(path, query = {}, body = undefined) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== ""));
  const method = body ? "POST" : "GET";
  let response;
  try {
    response = await fetch(`${path}?${parameters}`, { method, headers, body });
  } catch {
    throw new Error("The server did not respond. Is it still running?");
  }
  if (response.status === 401) {
    sessionStorage.removeItem(TOKEN_KEY);
    getElement("login-form").hidden = false;
    getElement("token-input").focus();
    const problem = token ? "That token is invalid. Try again" : "Enter this server's token";
    throw new Error(`${problem}, or open the URL that the server printed.`);
  }
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    throw new Error(error ?? response.statusText);
  }
  return response;
}

export async function fetchJson(path, query, body) {
  return (await sendRequest(path, query, body)).json();
}

export async function fetchBlob(path, query) {
  return (await sendRequest(path, query)).blob();
}

export function getRunPath(run, resource) {
  return `runs/${encodeURIComponent(run.name)}/${resource}`;
}

/** Return the probability that a prediction record gives to the class `label`. */
export function getProbability({ probabilities }, label) {
  // A numeric class arrives as 1, while the key of its probability may be "1.0".
  const isMatch = (key) => (typeof label === "number" ? Number(key) === label : key === label);
  return probabilities[Object.keys(probabilities).find(isMatch)];
}

/**
 * Guard one view against responses that arrive out of order. Each call of the returned function
 * starts a request, and returns a function that says whether that request is still the latest.
 */
export function createRequestSequence() {
  let latestId = 0;
  return () => {
    const requestId = ++latestId;
    return () => requestId === latestId;
  };
}
