// The table of checkpoints: all of them, or one run's.

import { $, button, chips, element, empty, muted, show } from "./dom.js";
import { bytes, moment, whole } from "./format.js";
import { Listing } from "./listing.js";
import { get, runRoute, send } from "./server.js";
import { address, bindControls, refresh, runAddress, setting } from "./view.js";

const listing = new Listing("dashboard/checkpoints", "checkpoint", 50);
const showControls = bindControls($("#checkpoints"));

function route(checkpoint) {
  const [kind] = checkpoint.checkpoint_id.split("/");
  return `${runRoute(checkpoint.run_id)}/checkpoints/${kind}/${encodeURIComponent(checkpoint.name)}`;
}

async function download(checkpoint) {
  const { url } = await get(`${route(checkpoint)}/archive`);
  // Behind a proxy, the server may not know the address that the browser uses.
  element("a", { href: url.slice(url.lastIndexOf("api/v1/")), download: "" }).click();
}

async function remove(checkpoint) {
  const step = checkpoint.step === null ? "" : ` at step ${whole(checkpoint.step)}`;
  const what = `the ${checkpoint.checkpoint_type} checkpoint “${checkpoint.name}” of “${checkpoint.run_name}”${step}`;
  if (!confirm(`Delete ${what}?\n\nThis cannot be undone.`)) return;
  await send("DELETE", route(checkpoint));
  refresh();
}

function actions(checkpoint) {
  const attempt = (act) => () => act(checkpoint).catch((error) => alert(error.message));
  const playground = { className: "button", href: address("playground", { right: checkpoint.tinker_path }) };
  return [
    checkpoint.sampled_on && element("a", playground, "Playground"),
    button("Download", attempt(download)),
    button("Delete", attempt(remove), { className: "danger" }),
  ];
}

function row(checkpoint, withRun) {
  const cell = (className, ...children) => element("td", { className }, ...children);
  const path = element("code", { className: "path" }, checkpoint.tinker_path);
  const run = element("a", { href: runAddress(checkpoint.run_id) }, checkpoint.run_name);
  return element(
    "tr",
    {},
    cell("name", element("b", {}, checkpoint.name), path, chips(checkpoint.user_metadata)),
    withRun && cell("run", run, muted(checkpoint.base_model)),
    cell("number step", checkpoint.step === null ? "–" : whole(checkpoint.step)),
    cell("", checkpoint.checkpoint_type, checkpoint.public && ", public"),
    cell("number", bytes(checkpoint.size_bytes)),
    cell("", moment(checkpoint.time), checkpoint.expires_at && muted(`expires ${moment(checkpoint.expires_at)}`)),
    cell("actions", ...actions(checkpoint)),
  );
}

function table(checkpoints, withRun) {
  const heading = (title, className = "") => element("th", { className }, title);
  const headings = [heading("Checkpoint"), withRun && heading("Run"), heading("Step", "number"), heading("Type")];
  const head = element("tr", {}, ...headings, heading("Size", "number"), heading("Saved"), heading(""));
  const rows = checkpoints.map((checkpoint) => row(checkpoint, withRun));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows));
}

export async function refreshCheckpoints(runId = null) {
  const page = await listing.read({ run_id: runId, search: setting("search") });
  showControls();
  show($("#checkpoint-table"), page.checkpoints.length ? table(page.checkpoints, !runId) : empty("No checkpoints."));
  show($("#checkpoint-footer"), ...listing.footer(page));
}
