// The page of one run: its state and family, its charts, its rollouts and its checkpoints.

import { refreshCharts } from "./charts.js";
import { refreshCheckpoints } from "./checkpoints.js";
import { $, chips, element, muted, show } from "./dom.js";
import { ago, counted, moment, whole } from "./format.js";
import { refreshRollouts } from "./rollouts.js";
import { editButton } from "./run_editor.js";
import { badge, labels, stateOf } from "./run_state.js";
import { get, runRoute } from "./server.js";
import { address, runAddress } from "./view.js";

const link = (run) => element("a", { href: runAddress(run.id) }, run.name);
const line = (...children) => element("p", {}, ...children);

function progress(run) {
  const started = `Started ${moment(run.created)}.`;
  if (!run.last_step) return `${started} It has taken no step${run.step ? ` since step ${whole(run.step)}` : ""}.`;
  const last = `Its last step, ${whole(run.step)}, was ${ago(run.last_step)} (${moment(run.last_step)})`;
  return `${started} ${last}, after ${counted(run.tokens, "token")}.`;
}

function origin(run) {
  if (!run.resumed_from) return null;
  const checkpoint = element("b", { title: run.resumed_from }, run.resumed_from.split("/").at(-1));
  if (!run.parent) return line("Resumed from the published checkpoint ", checkpoint, ".");
  const together = element("a", { href: address("runs", [["run", run.parent.id], ["run", run.id]]) }, "Chart both");
  return line("Resumed from the checkpoint ", checkpoint, " of ", link(run.parent), ". ", together);
}

function showHead(run) {
  const { why, tone } = stateOf(run);
  const facts = [run.base_model, run.lora_rank ? `LoRA rank ${run.lora_rank}` : "full weights", run.loss_fn, run.id];
  const failureIsNews = run.failure && !why.includes(run.failure);
  show(
    $("#run-head"),
    element("div", { className: "title" }, element("h1", {}, run.name), badge(run), ...labels(run), editButton(run)),
    line(muted(facts.filter(Boolean).join(" · "))),
    element("p", { className: tone === "bad" ? "bad" : "" }, why),
    line(progress(run)),
    failureIsNews && line(muted("Its last failed request: "), run.failure),
    origin(run),
    ...run.children.map((child) => line("Resumed as ", link(child), ".")),
    chips(run.metadata),
  );
}

export async function refreshRun(runId) {
  const run = await get(`${runRoute(runId)}/overview`);
  showHead(run);
  await Promise.all([refreshCharts([{ ...run, colour: 0 }]), refreshRollouts(run), refreshCheckpoints(runId)]);
}
