// Text for numbers and labels.

/** Round a number to three significant digits. Any other value is returned unchanged. */
export function formatValue(value) {
  return typeof value === "number" ? String(Number(value.toPrecision(3))) : value;
}

export function formatLabels(labels) {
  return Object.entries(labels).map((entry) => entry.join(" ")).join(", ");
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatDuration(seconds) {
  const minutes = seconds / 60;
  return minutes < 120 ? `${minutes.toFixed(1)} minutes` : `${(minutes / 60).toFixed(1)} hours`;
}

/** Return the sentences that go with the out-of-fold predictions of `run`. */
export function describePredictions({ repeats, assumption }) {
  const averaging = repeats > 1 && `Values are means over ${repeats} cross-validation repeats.`;
  return [averaging, assumption].filter(Boolean).join(" ");
}
