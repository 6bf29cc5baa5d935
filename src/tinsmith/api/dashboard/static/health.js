// The banner that says when the server is in trouble, and marks what the page shows as old.

import { $, show } from "./dom.js";
import { duration } from "./format.js";

const LATE_MILLISECONDS = 3000;
const SILENT_WORKER_SECONDS = 5;
const watches = [];
let reportedProblem = "";

/** Follows one kind of repeated request: whether the last one failed, and whether the present one is late. */
export class Watch {
  error = null;
  askedAt = null;
  answeredAt = null;

  constructor() {
    watches.push(this);
  }

  async run(work) {
    this.askedAt = Date.now();
    try {
      await work();
      this.error = null;
      this.answeredAt = Date.now();
    } catch (error) {
      this.error = error;
    }
    this.askedAt = null;
    showBanner();
  }

  /** Why its figures are no longer live, if they are not. */
  get outage() {
    if (this.error?.unanswered || this.error?.status >= 500) return this.error.message;
    const waited = Date.now() - (this.askedAt ?? Infinity);
    if (waited > LATE_MILLISECONDS) return `The server has not answered for ${Math.floor(waited / 1000)} s.`;
    return null;
  }
}

function workerProblem(worker, { ready, worker_silent_seconds: silence }, requests) {
  if (!ready) return `${worker} is starting or stopping, so ${requests} are waiting.`;
  if (silence < SILENT_WORKER_SECONDS) return "";
  return `${worker} has been silent for ${duration(Math.floor(silence))}. It is in a long computation, or hung.`;
}

/** `complaint` is what `healthz` has against the server, such as a full disk. */
export function reportHealth(stats, complaint) {
  const problems = stats.base_models
    ? Object.entries(stats.base_models).map(([name, own]) => workerProblem(`The worker of ${name}`, own, "its requests"))
    : [workerProblem("The worker", stats, "requests")];
  reportedProblem = problems.filter(Boolean).join(" ") || complaint;
}

function describeOutage({ outage, answeredAt }) {
  if (!answeredAt) return outage;
  return `${outage} What you see is from ${new Date(answeredAt).toLocaleTimeString()}.`;
}

function showBanner() {
  const down = watches.find((watch) => watch.outage);
  const refused = watches.find((watch) => watch.error);
  const problem = down ? describeOutage(down) : (refused?.error.message ?? reportedProblem);
  document.body.classList.toggle("stale", Boolean(down));
  $("#problem").hidden = !problem;
  show($("#problem"), problem);
}

export const bannerTimer = setInterval(showBanner, 500);
