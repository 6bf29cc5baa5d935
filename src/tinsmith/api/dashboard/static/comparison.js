// The first page: the table of runs, and the charts of those that are ticked in it.

import { refreshCharts } from "./charts.js";
import { $, button, element, muted, show } from "./dom.js";
import { readRuns, showRuns } from "./run_table.js";
import { get, runRoute } from "./server.js";
import { change, currentView, listSetting, pin, runAddress } from "./view.js";

/** As many as there are colours. */
const MOST_RUNS = 10;
const RUNS_AT_FIRST = 3;

const chosenIds = () => (listSetting("run") ?? []).slice(0, MOST_RUNS);

function toggle(runId) {
  const chosen = chosenIds();
  change({ run: chosen.includes(runId) ? chosen.filter((id) => id !== runId) : [...chosen, runId] });
}

function selector(run) {
  const chosen = chosenIds();
  const checked = chosen.includes(run.id);
  return element("input", {
    type: "checkbox",
    className: checked ? `run-${chosen.indexOf(run.id)}` : "",
    ariaLabel: `Chart ${run.name}`,
    checked,
    disabled: !checked && chosen.length >= MOST_RUNS,
    onclick: () => toggle(run.id),
  });
}

/** A chosen run need not be on the table's page. One from another user's address does not exist. */
async function readChosen(runId, listed) {
  try {
    return listed.find((run) => run.id === runId) ?? (await get(`${runRoute(runId)}/overview`));
  } catch (error) {
    if (error.status !== 404) throw error;
    return { id: runId, name: "No such run", latest: {} };
  }
}

function legendEntry(run) {
  const remove = button("×", () => toggle(run.id), { ariaLabel: `Remove ${run.name}` });
  const name = element("a", { href: runAddress(run.id) }, run.name);
  return element("li", { className: `swatch run-${run.colour}` }, name, run.resumed_from && muted("resumed"), remove);
}

function showLegend(runs, listed) {
  const firstIds = listed.slice(0, MOST_RUNS).map((run) => run.id);
  show(
    $("#legend"),
    element("ul", {}, ...runs.map(legendEntry)),
    !runs.length && muted(`Tick up to ${MOST_RUNS} runs to compare them.`),
    firstIds.length > 1 && button(`Chart the first ${firstIds.length}`, () => change({ run: firstIds })),
    runs.length > 0 && button("Clear", () => change({ run: [] })),
  );
}

export async function refreshComparison() {
  const { path } = currentView();
  const page = await readRuns();
  if (currentView().path !== path) return;
  if (listSetting("run") === null && page.runs.length) pin({ run: page.runs.slice(0, RUNS_AT_FIRST).map((run) => run.id) });
  showRuns(page, selector);
  const chosen = await Promise.all(chosenIds().map((runId) => readChosen(runId, page.runs)));
  const runs = chosen.map((run, colour) => ({ ...run, colour }));
  showLegend(runs, page.runs);
  await refreshCharts(runs);
}
