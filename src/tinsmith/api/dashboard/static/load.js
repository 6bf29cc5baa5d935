// Throughput, queue and memory of the whole server, since this page was opened.

import { $, element, muted, show } from "./dom.js";
import { bytes, counted, number } from "./format.js";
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

export async function refreshLoad() {
  const [stats, complaint] = await Promise.all([get("stats"), get("healthz").then(() => "", (error) => error.message)]);
  readings.push({ ...stats, time: performance.now() / 1000 });
  if (readings.length > READINGS_KEPT) readings.shift();
  show($("#load"), ...TILES.map(tile));
  reportHealth(stats, complaint);
}
