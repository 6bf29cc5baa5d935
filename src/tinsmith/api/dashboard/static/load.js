// Throughput, queue and memory of the whole server since this page was opened, and of each base model if it has several.

import { $, element, muted, show } from "./dom.js";
import { bytes, counted, number, whole } from "./format.js";
import { reportHealth } from "./health.js";
import { get } from "./server.js";

const READINGS_KEPT = 150;
const READINGS_PER_RATE = 5;
const readings = [];

// A counter falls only when the server restarts.
const rate = (name) => (now, before) => Math.max(0, now[name] - before[name]) / (now.time - before.time || 1);
const perSecond = (value) => `${number(Math.round(value))} tokens/s`;
const queued = (now) => now.queued_training_requests + now.queued_sample_requests;

/** A tile is left out where the backend does not report its figure. */
const TILES = [
  ["Training", rate("training_tokens_total"), perSecond],
  ["Sampling", rate("sampled_tokens_total"), perSecond],
  ["Queue", queued, (value) => counted(value, "request")],
  ["Device memory", (now) => now.device_memory_bytes, bytes],
  ["Host memory", (now) => now.host_memory_bytes, bytes],
  ["KV cache", (now) => now.kv_cache_used_fraction, (value) => `${Math.round(100 * value)}% used`],
];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function sparkline(values) {
  const highest = Math.max(...values) || 1;
  const points = values.map((value, index) => `${(100 * index) / (values.length - 1 || 1)},${22 - (20 * value) / highest}`);
  const line = shape("polyline", { points: points.join(" ") });
  return shape("svg", { viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": true }, line);
}

function tile([title, read, spell]) {
  const values = readings.map((now, index) => read(now, readings[Math.max(0, index - READINGS_PER_RATE)]));
  const latest = values.at(-1);
  if (latest === undefined) return null;
  const known = values.filter((value) => value !== undefined);
  return element("div", { className: "tile card" }, muted(title), element("b", {}, spell(latest)), sparkline(known));
}

/** A phone shows the title in the cell, as it has no room for the table's head. */
function figureCell(title, text) {
  const cell = element("td", { className: "number" }, text);
  cell.dataset.title = title;
  return cell;
}

/** The same figures as the tiles, for one base model. */
function baseModelRow(name, columns) {
  const own = (reading) => ({ ...reading.base_models?.[name], time: reading.time });
  const now = own(readings.at(-1));
  const before = own(readings[Math.max(0, readings.length - 1 - READINGS_PER_RATE)]);
  const cells = columns.map(([title, read, spell]) => {
    const value = read(now, before);
    return figureCell(title, Number.isFinite(value) ? spell(value) : "–");
  });
  const state = element("td", { className: now.ready ? "" : "bad" }, now.ready ? "ready" : "not ready");
  const restarts = figureCell("Restarts", whole(now.worker_restarts_total));
  return element("tr", {}, element("td", {}, name), state, restarts, ...cells);
}

function baseModelTable(baseModels) {
  const columns = TILES.filter(([, read]) => Object.values(baseModels).some((own) => read(own, own) !== undefined));
  const figures = ["Restarts", ...columns.map(([title]) => title)].map((title) => element("th", { className: "number" }, title));
  const head = element("tr", {}, element("th", {}, "Base model"), element("th", {}, "Worker"), ...figures);
  const rows = Object.keys(baseModels).map((name) => baseModelRow(name, columns));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows));
}

export async function refreshLoad() {
  const [stats, complaint] = await Promise.all([get("stats"), get("healthz").then(() => "", (error) => error.message)]);
  readings.push({ ...stats, time: performance.now() / 1000 });
  if (readings.length > READINGS_KEPT) readings.shift();
  show($("#load"), ...TILES.map(tile));
  $("#base-models").hidden = !stats.base_models;
  if (stats.base_models) show($("#base-models"), baseModelTable(stats.base_models));
  reportHealth(stats, complaint);
}
