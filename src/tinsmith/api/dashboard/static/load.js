// Throughput, queue and memory of the whole server, since this page was opened.

import { sparkline } from "./chart.js";
import { $, bytes, element, muted, number, show } from "./dom.js";
import { api } from "./server.js";

const READINGS_KEPT = 150;
const READINGS_PER_RATE = 5;
const readings = [];

// A counter falls only when the server restarts.
const rate = (name) => (now, before) => Math.max(0, now[name] - before[name]) / (now.time - before.time || 1);
const perSecond = (value) => `${number(Math.round(value))} tokens/s`;
const requests = (value) => `${value} ${value === 1 ? "request" : "requests"}`;

/** A tile is left out where the backend does not report its figure. */
const TILES = [
  ["Training", rate("training_tokens_total"), perSecond],
  ["Sampling", rate("sampled_tokens_total"), perSecond],
  ["Queue", (now) => now.queued_training_requests + now.queued_sample_requests, requests],
  ["Device memory", (now) => now.device_memory_bytes, bytes],
  ["Host memory", (now) => now.host_memory_bytes, bytes],
  ["KV cache", (now) => now.kv_cache_used_fraction, (value) => `${Math.round(100 * value)}% used`],
];

function tile([title, read, spell]) {
  const points = readings.map((now, i) => [now.time, read(now, readings[Math.max(0, i - READINGS_PER_RATE)]) ?? null]);
  const [, latest] = points.at(-1);
  if (latest === null) return [];
  return element("div", { className: "tile card" }, muted(title), element("b", {}, spell(latest)), sparkline(points));
}

/** Returns whether the worker is up. */
export async function refreshLoad() {
  const stats = await api("stats");
  readings.push({ ...stats, time: performance.now() / 1000 });
  if (readings.length > READINGS_KEPT) readings.shift();
  show($("#load"), ...TILES.flatMap(tile));
  return Boolean(stats.ready);
}
