// Making elements and spelling values. A string only ever becomes a text node.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const muted = (text) => element("span", { className: "muted" }, text);

/** Leaves unchanged content alone, so that a refresh takes away neither focus nor a selection. */
export function show(parent, ...children) {
  const draft = parent.cloneNode();
  draft.append(...children);
  if (!draft.isEqualNode(parent)) parent.replaceChildren(...draft.childNodes);
}

export function metadata(entries) {
  const chip = ([name, value]) => element("li", {}, muted(`${name} `), String(value));
  return element("ul", { className: "chips" }, ...Object.entries(entries ?? {}).map(chip));
}

/** Buttons that move `page.offset` through a listing, given its cursor. */
export function pager(page, { offset, limit, total_count: total }, refresh) {
  const move = (to) => {
    page.offset = to;
    refresh();
  };
  if (offset && offset >= total) move(Math.max(0, offset - limit));
  if (total <= limit) return [];
  return [
    element("button", { disabled: !offset, onclick: () => move(offset - limit) }, "Newer"),
    muted(`${offset + 1}–${Math.min(offset + limit, total)} of ${total}`),
    element("button", { disabled: offset + limit >= total, onclick: () => move(offset + limit) }, "Older"),
  ];
}

export function number(value) {
  if (value && Math.abs(value) < 1e-3) return Number(value.toPrecision(4)).toExponential();
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const moment = (text) => new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Enough of a run's id to tell it from others: the start of its session's id, and its number there. */
export const shortId = (runId) => `${runId.slice(0, 8)}:${runId.split(":").at(-1)}`;
