// The table of checkpoints, and the page that lists them all.

import { $, bytes, element, metadata, moment, muted, pager, shortId, show } from "./dom.js";
import { api, runRoute } from "./server.js";

const page = { offset: 0 };

export function parts(checkpoint) {
  const [runId, kind, name] = checkpoint.tinker_path.slice("tinker://".length).split("/");
  return { runId, name, route: `${runRoute(runId)}/checkpoints/${kind}/${encodeURIComponent(name)}` };
}

async function download(checkpoint) {
  const { url } = await api(`${parts(checkpoint).route}/archive`);
  // Behind a proxy, the server may not know the address that the browser uses.
  element("a", { href: url.slice(url.lastIndexOf("api/v1/")), download: "" }).click();
}

async function remove(checkpoint, refresh) {
  if (!confirm(`Delete ${checkpoint.tinker_path}?\n\nThis cannot be undone.`)) return;
  await api(parts(checkpoint).route, { method: "DELETE" });
  refresh();
}

function row(checkpoint, refresh, withRun) {
  const { runId, name } = parts(checkpoint);
  const cell = (...children) => element("td", {}, ...children);
  const button = (label, className, act) =>
    element("button", { className, onclick: () => act(checkpoint, refresh).catch((error) => alert(error.message)) }, label);
  const path = element("code", { className: "path" }, checkpoint.tinker_path);
  return element(
    "tr",
    {},
    cell(element("b", {}, name), path, metadata(checkpoint.user_metadata)),
    ...(withRun ? [cell(element("a", { href: `#runs/${runId}` }, shortId(runId)))] : []),
    cell(checkpoint.checkpoint_type, checkpoint.public ? ", public" : ""),
    cell(bytes(checkpoint.size_bytes)),
    cell(moment(checkpoint.time), checkpoint.expires_at ? muted(`expires ${moment(checkpoint.expires_at)}`) : ""),
    cell(button("Download", "", download), button("Delete", "danger", remove)),
  );
}

export function checkpointTable(checkpoints, refresh, withRun = false) {
  if (!checkpoints.length) return element("p", { className: "empty" }, "No checkpoints.");
  const titles = ["Checkpoint", ...(withRun ? ["Run"] : []), "Type", "Size", "Saved", ""];
  const head = element("thead", {}, element("tr", {}, ...titles.map((title) => element("th", {}, title))));
  return element("table", {}, head, element("tbody", {}, ...checkpoints.map((one) => row(one, refresh, withRun))));
}

export async function refreshCheckpoints({ refresh }) {
  const { checkpoints, cursor } = await api(`checkpoints?limit=50&offset=${page.offset}`);
  show($("#all-checkpoints"), checkpointTable(checkpoints, refresh, true));
  show($("#checkpoint-pager"), ...pager(page, cursor, refresh));
}
