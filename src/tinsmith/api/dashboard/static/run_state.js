// What is known of how a run is doing. The server only knows what its client has told it, or has stopped telling it.

import { element } from "./dom.js";
import { duration } from "./format.js";

/** The SDK sends a heartbeat every ten seconds. */
const SILENT_SECONDS = 25;

/** A word for the run's state, a tone to show it in, and a sentence that explains it. */
export function stateOf(run) {
  if (run.corrupted) return { word: "failed", tone: "bad", why: run.failure ?? "The server could not recover its model." };
  if (run.status === "success") return { word: "finished", tone: "plain", why: run.detail ?? "Its script closed its client." };
  if (run.status === "errored") {
    const known = run.failure ? `Its script gave no reason. Its last failed request: ${run.failure}` : "Its script gave no reason.";
    return { word: "errored", tone: "bad", why: run.detail ?? known };
  }
  if (run.status === "interrupted") return { word: "interrupted", tone: "warn", why: run.detail ?? "Its script was stopped." };
  if (run.status === "expired" || run.silent_seconds === null) {
    const why = "Its script went away without closing its client, so it may have finished or crashed.";
    return { word: "disconnected", tone: "plain", why };
  }
  if (run.silent_seconds >= SILENT_SECONDS) {
    const why = `Nothing has come from its script for ${duration(Math.floor(run.silent_seconds))}. It may have ended, or crashed.`;
    return { word: "silent", tone: "warn", why };
  }
  return { word: "connected", tone: "good", why: `Its script was heard from ${Math.floor(run.silent_seconds)} s ago.` };
}

export function badge(run) {
  const { word, tone, why } = stateOf(run);
  return element("span", { className: `badge ${tone}`, title: why }, word);
}

export function labels(run) {
  const tags = run.tags.map((tag) => element("span", { className: "tag" }, tag));
  return [...tags, run.hidden && element("span", { className: "badge plain" }, "hidden")];
}
