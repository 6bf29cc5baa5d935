// The charts of the chosen runs. Each asks for its points when they have changed, and only while it is in view.

import { Chart } from "./chart.js";
import { $, element, empty, show } from "./dom.js";
import { GROUPS, inOrder } from "./figures.js";
import { get, runRoute } from "./server.js";
import { bindControls, change, refresh, setting } from "./view.js";

const BUCKETS = 300;
const CHARTS_READ_AHEAD = 6;
const showControls = bindControls($("#chart-controls"));
const darkScheme = matchMedia("(prefers-color-scheme: dark)");
/**
 * By the `name` of their figure: the `chart`, whether it is `inView` (null until that is known), its `curves` by run,
 * and descriptions of what is `wanted` in it and of what it has `drawn`.
 */
const panels = new Map();
const groups = new Map(GROUPS.map((title) => [title, addGroup(title)]));
let chosenRuns = [];
const viewport = new IntersectionObserver(noteVisibility, { rootMargin: "100px" });

function addGroup(title) {
  const grid = element("div", { className: "grid" });
  $("#chart-groups").append(element("section", { hidden: true }, element("h2", {}, title), grid));
  return grid;
}

function noteVisibility(entries) {
  for (const { target, isIntersecting } of entries) {
    const panel = panels.get(target.dataset.figure);
    if (panel) panel.inView = isIntersecting;
  }
  // A failure is left to the page's next refresh, which reports it.
  if (entries.some((entry) => entry.isIntersecting)) refreshPanels().catch(() => {});
}

function currentLook() {
  const numeric = (name) => (Number.isFinite(parseFloat(setting(name))) ? parseFloat(setting(name)) : null);
  const window = Math.min(1000, Math.max(1, Math.round(numeric("smooth") ?? 1)));
  return {
    x: ["tokens", "time"].includes(setting("x")) ? setting("x") : "step",
    start: numeric("start"),
    stop: numeric("stop"),
    log: setting("log") !== null,
    window,
    smooth: window > 1,
  };
}

function zoom(start, stop) {
  if (start === null) return change({ start, stop });
  if (currentLook().x === "time") return change({ start: start.toFixed(2), stop: stop.toFixed(2) });
  change({ start: Math.floor(start), stop: Math.ceil(stop) });
}

/** Gives each figure a panel in its group, and removes all others. */
function arrange(figures) {
  for (const [name, { chart }] of panels) {
    if (figures.some((figure) => figure.name === name)) continue;
    viewport.unobserve(chart.element);
    chart.clear();
    panels.delete(name);
  }
  for (const figure of figures.filter(({ name }) => !panels.has(name))) {
    const chart = new Chart(figure, zoom);
    panels.set(figure.name, { name: figure.name, chart, inView: null, curves: new Map(), wanted: null, drawn: null });
    viewport.observe(chart.element);
  }
  for (const [title, grid] of groups) {
    const wanted = figures.filter(({ group }) => group === title).map(({ name }) => panels.get(name).chart.element);
    const same = wanted.length === grid.children.length && wanted.every((one, index) => one === grid.children[index]);
    if (!same) grid.replaceChildren(...wanted);
    grid.parentElement.hidden = !wanted.length;
  }
}

/** The request for a run's curve, which is made once for each revision and look. One that failed is made again. */
function readCurve(panel, run, look) {
  const query = { name: panel.name, x: look.x, start: look.start, stop: look.stop, window: look.window, buckets: BUCKETS };
  const key = JSON.stringify([run.revision, query]);
  if (panel.curves.get(run.id)?.key !== key) {
    const points = get(`${runRoute(run.id)}/curve`, query);
    points.catch(() => panel.curves.delete(run.id));
    panel.curves.set(run.id, { key, points });
  }
  return panel.curves.get(run.id).points;
}

const runsOf = (panel) => chosenRuns.filter((run) => Object.hasOwn(run.latest, panel.name));

async function refreshPanel(panel, look) {
  const runs = runsOf(panel);
  const wanted = JSON.stringify([runs.map((run) => [run.id, run.revision, run.name, run.colour]), look, darkScheme.matches]);
  panel.wanted = wanted;
  if (wanted === panel.drawn) return;
  if (!panel.inView) {
    panel.drawn = null;
    return panel.chart.clear();
  }
  const curves = await Promise.all(runs.map((run) => readCurve(panel, run, look)));
  if (wanted !== panel.wanted || wanted === panel.drawn) return; // Another refresh has overtaken this one.
  panel.drawn = wanted;
  panel.chart.draw(
    runs.map((run, index) => ({ ...curves[index], name: run.name, colour: run.colour })),
    look,
  );
}

/** Which charts are in view is known only after the page has been laid out. Meanwhile the server can read the first. */
function readAhead(figures, look) {
  for (const { name } of figures.slice(0, CHARTS_READ_AHEAD)) {
    const panel = panels.get(name);
    if (panel.inView === null) runsOf(panel).forEach((run) => readCurve(panel, run, look));
  }
}

function forgetOtherRuns() {
  for (const { curves } of panels.values()) {
    for (const runId of curves.keys()) {
      if (!chosenRuns.some((run) => run.id === runId)) curves.delete(runId);
    }
  }
}

function refreshPanels() {
  const look = currentLook();
  return Promise.all([...panels.values()].map((panel) => refreshPanel(panel, look)));
}

function customLossNote(runs) {
  const names = runs.filter((run) => run.loss_fn === "custom").map((run) => `“${run.name}”`);
  if (!names.length) return null;
  const text = `The loss of ${names.join(", ")} is computed by its script, and the server sees only its gradient.`;
  return element("p", { className: "note" }, `${text} To chart it, have the script log it.`);
}

/** Each run has the number of its `colour`. */
export async function refreshCharts(runs) {
  const figures = inOrder(runs.flatMap((run) => Object.keys(run.latest)));
  const look = currentLook();
  showControls();
  $("#chart-controls").hidden = !figures.length;
  $("#reset-zoom").disabled = look.start === null && look.stop === null;
  show($("#chart-notes"), customLossNote(runs), runs.length > 0 && !figures.length && empty("No steps yet."));
  arrange(figures);
  chosenRuns = runs;
  forgetOtherRuns();
  readAhead(figures, look);
  await refreshPanels();
}

$("#reset-zoom").onclick = () => zoom(null, null);
darkScheme.onchange = refresh;
