// The list of runs, and the curves and checkpoints of the chosen one.

import { Chart } from "./chart.js";
import { checkpointTable } from "./checkpoints.js";
import { $, element, metadata, moment, muted, pager, shortId, show } from "./dom.js";
import { api, runRoute } from "./server.js";

const page = { offset: 0 };
const endedSessions = new Map();
const charts = ["loss", "grad_norm", "learning_rate"].map((name) => [name, new Chart($(`#${name}`))]);
const STATES = { success: "finished", session: "expired" };
let history = [];

/** A run has its name and its state from its session. */
async function describe(run) {
  const id = run.training_run_id;
  const [sessionId] = id.split(":");
  const session = endedSessions.get(sessionId) ?? (await api(`sessions/${sessionId}`));
  const ending = session.status.reason?.type;
  if (ending) endedSessions.set(sessionId, session);
  const entries = { ...session.user_metadata, ...run.user_metadata };
  const name = run.user_metadata?.name || session.display_name || entries.name || entries.recipe_name || shortId(id);
  const state = run.corrupted ? "corrupted" : (STATES[ending] ?? ending ?? "active");
  return { ...run, id, entries, name: String(name), state };
}

const badge = (run) => element("span", { className: `badge ${run.state}` }, run.state);

function listItem(run, chosen) {
  const properties = { href: `#runs/${run.id}`, ariaCurrent: String(run.id === chosen) };
  return element("a", properties, element("b", {}, run.name), badge(run), muted(moment(run.last_request_time)));
}

function drawCurves() {
  const value = (point, name) => {
    if (name !== "loss" || point.loss === null) return point[name];
    if (!point.tokens) return null;
    return $("#per-token").checked ? point.loss / point.tokens : point.loss;
  };
  for (const [name, chart] of charts) chart.draw(history.map((point) => [point.step, value(point, name)]));
}

async function showRun(id, listed, refresh) {
  const route = runRoute(id);
  const [run, { points }, { checkpoints }] = await Promise.all([
    listed ?? api(route).then(describe),
    api(`${route}/history`),
    api(`${route}/checkpoints`),
  ]);
  const facts = [run.base_model, run.is_lora ? `LoRA rank ${run.lora_rank}` : "full weights", run.id];
  const title = element("h1", {}, run.name, badge(run));
  show($("#run-head"), title, element("p", { className: "muted" }, facts.join(" · ")), metadata(run.entries));
  show($("#run-checkpoints"), checkpointTable(checkpoints, refresh));
  $("#run").hidden = false;
  history = points;
  drawCurves();
}

export async function refreshRuns({ argument, refresh }) {
  const { training_runs: found, cursor } = await api(`training_runs?limit=15&offset=${page.offset}`);
  const runs = await Promise.all(found.map(describe));
  const chosen = argument || runs[0]?.id;
  $("#no-runs").hidden = cursor.total_count > 0;
  $("#runs-page aside").hidden = !cursor.total_count;
  show($("#run-list"), ...runs.map((run) => listItem(run, chosen)));
  show($("#run-pager"), ...pager(page, cursor, refresh));
  if (!chosen) return;
  try {
    await showRun(chosen, runs.find((run) => run.id === chosen), refresh);
  } catch (error) {
    $("#run").hidden = true;
    throw error;
  }
}

$("#per-token").onchange = drawCurves;
