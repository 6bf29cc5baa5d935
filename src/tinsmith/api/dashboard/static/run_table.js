// The table of runs: its search, its columns and its order.

import { $, button, chips, element, empty, muted, option, show } from "./dom.js";
import { describeFigure, headlines, inOrder } from "./figures.js";
import { ago, moment, number, whole } from "./format.js";
import { Listing } from "./listing.js";
import { editButton } from "./run_editor.js";
import { badge, labels, stateOf } from "./run_state.js";
import { bindControls, change, listSetting, runAddress, setting } from "./view.js";

const listing = new Listing("dashboard/runs", "run", 25);
const showControls = bindControls($("#run-filters"));

const when = (time) => (time ? element("span", { title: moment(time) }, ago(time)) : muted("–"));

function state(run) {
  const { tone, why } = stateOf(run);
  return element("div", {}, badge(run), tone === "bad" && element("p", { className: "reason", title: why }, why));
}

/** Without its organisation or folder. */
const baseModel = (run) => element("span", { title: run.base_model }, run.base_model.split("/").findLast(Boolean));

/** Each has the `key` that the server sorts it by. */
const FIXED_COLUMNS = [
  { key: "status", title: "State", cell: state },
  { key: "step", title: "Step", className: "number", cell: (run) => whole(run.step) },
  { key: "last_step", title: "Last step", cell: (run) => when(run.last_step) },
  { key: "created", title: "Started", cell: (run) => when(run.created) },
  { key: "base_model", title: "Base model", className: "model", cell: baseModel },
];

const isMetadata = (key) => key.startsWith("metadata:");

/** The column of `figure:NAME` or `metadata:KEY`. */
function chosenColumn(key) {
  const name = key.slice(key.indexOf(":") + 1);
  if (isMetadata(key)) {
    const cell = (run) => (Object.hasOwn(run.metadata, name) ? run.metadata[name] : muted("–"));
    return { key, title: name, className: "value", cell };
  }
  const cell = (run) => {
    if (!Object.hasOwn(run.latest, name)) return muted("–");
    return run.latest[name] === null ? "not finite" : number(run.latest[name]);
  };
  return { key, title: describeFigure(name).title, className: "number", cell };
}

const order = () => ({ sort: setting("sort") ?? "created", descending: setting("ascending") === null });

function heading({ key, title, className = "" }) {
  const { sort, descending } = order();
  const ascending = key === sort ? descending : key !== "created";
  const cell = element("th", { className }, button(title, () => change({ sort: key, ascending: ascending || null, offset: null })));
  if (key === sort) cell.ariaSort = descending ? "descending" : "ascending";
  return cell;
}

/** On a narrow screen the cells wrap, and each is labelled with its column's title. */
function bodyCell({ title, cell, className = "" }, run) {
  const node = element("td", { className }, cell(run));
  node.dataset.title = title;
  return node;
}

function row(run, columns, selector) {
  const name = element("a", { href: runAddress(run.id) }, run.name);
  const shown = new Set(columns.map((column) => column.key));
  const others = Object.entries(run.metadata).filter(([key]) => key !== "name" && !shown.has(`metadata:${key}`));
  return element(
    "tr",
    {},
    element("td", { className: "choice" }, selector(run)),
    element("td", { className: "name" }, name, run.resumed_from && muted("resumed"), ...labels(run), chips(Object.fromEntries(others))),
    ...columns.map((column) => bodyCell(column, run)),
    element("td", { className: "edit" }, editButton(run)),
  );
}

function table(runs, chosenKeys, selector) {
  const columns = [...chosenKeys.map(chosenColumn), ...FIXED_COLUMNS];
  const headings = [heading({ key: "name", title: "Run" }), ...columns.map(heading)];
  const head = element("thead", {}, element("tr", {}, element("th"), ...headings, element("th")));
  return element("table", {}, head, element("tbody", {}, ...runs.map((run) => row(run, columns, selector))));
}

function showColumnChoices(page, chosenKeys) {
  const figures = inOrder(page.figures).map(({ name }) => `figure:${name}`);
  const keys = [...new Set([...figures, ...page.metadata_keys.map((key) => `metadata:${key}`), ...chosenKeys])];
  const choice = (key) => {
    const checked = chosenKeys.includes(key);
    const onclick = () => change({ column: checked ? chosenKeys.filter((other) => other !== key) : [...chosenKeys, key] });
    const box = element("input", { type: "checkbox", checked, onclick });
    return element("label", {}, box, chosenColumn(key).title);
  };
  const group = (title, own) => own.length > 0 && element("fieldset", {}, element("legend", {}, title), ...own.map(choice));
  const ofFigures = keys.filter((key) => !isMetadata(key));
  show($("#column-groups"), group("Latest figures", ofFigures), group("Metadata", keys.filter(isMetadata)));
}

export function readRuns() {
  const filters = { search: setting("search"), base_model: setting("model"), hidden: setting("hidden") !== null };
  return listing.read({ ...filters, ...order() });
}

/** `selector` makes the control with which a run is put on the charts. */
export function showRuns(page, selector) {
  const chosenKeys = listSetting("column") ?? headlines(page.figures).map((name) => `figure:${name}`);
  const hasRuns = page.base_models.length > 0;
  const nothing = hasRuns ? "No run matches." : "No runs yet. One appears here when a client creates a model.";
  show($("#run-filters [name=model]"), option("", "All base models"), ...page.base_models.map((name) => option(name, name)));
  show($("#hidden-count"), page.hidden ? ` (${whole(page.hidden)})` : "");
  showControls();
  showColumnChoices(page, chosenKeys);
  show($("#run-table"), page.runs.length ? table(page.runs, chosenKeys, selector) : empty(nothing));
  show($("#run-footer"), ...listing.footer(page));
}
