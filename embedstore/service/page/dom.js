// DOM helpers. Data from the store enters the page only as text nodes, never as markup.

export const getElement = (id) => document.getElementById(id);

/** Create an HTML element. `selector` is a tag with an optional class, such as "p.hint". */
export function createElement(selector, ...children) {
  const [tag, className] = selector.split(".");
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Create a table with a row for each of `records`. A column is `[title, renderCell(record)]`. */
export function createTable(columns, records) {
  const header = createElement("tr", ...columns.map(([title]) => createElement("th", title)));
  const rows = records.map((record) => {
    const cells = columns.map(([, renderCell]) => createElement("td", renderCell(record)));
    return createElement("tr", ...cells);
  });
  return createElement("table", header, ...rows);
}

export function createLinkButton(text, handleClick) {
  const button = createElement("button.link", text);
  button.onclick = withErrorBanner(handleClick);
  return button;
}

/** Make `values` the options of the select element `id`. */
export function setOptions(id, values) {
  getElement(id).replaceChildren(...values.map((value) => new Option(value, value)));
}

/** Wrap an event handler, so that its error appears in the banner. */
export function withErrorBanner(handleEvent) {
  return async (event) => {
    getElement("error-banner").hidden = true;
    try {
      await handleEvent(event);
    } catch (error) {
      getElement("error-message").textContent = error.message;
      getElement("error-banner").hidden = false;
    }
  };
}

export function scrollIntoViewIfNeeded(element) {
  const { top } = element.getBoundingClientRect();
  if (top < 0 || top > innerHeight * 0.7) element.scrollIntoView();
}
