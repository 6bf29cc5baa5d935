// Signing in, choosing the page from the address, and keeping it fresh.

import { refreshCheckpoints } from "./checkpoints.js";
import { $ } from "./dom.js";
import { refreshLoad } from "./load.js";
import { refreshPlayground } from "./playground.js";
import { refreshRuns } from "./runs.js";
import { api, hasKey, useKey } from "./server.js";

const REFRESH_MILLISECONDS = 2000;
const PAGES = { runs: refreshRuns, checkpoints: refreshCheckpoints, playground: refreshPlayground };
let baseModel;
let wake;

function report(problem) {
  $("#problem").hidden = !problem;
  if ($("#problem").textContent !== problem) $("#problem").textContent = problem;
}

async function greet() {
  const [capabilities, key] = await Promise.all([api("get_server_capabilities"), api("auth/apikey/me")]);
  baseModel = capabilities.supported_models[0].model_name;
  $("#serving").textContent = hasKey() ? `${baseModel} · ${key.name}` : baseModel;
  $("#sign-out").hidden = !hasKey();
  $("main").hidden = false;
}

async function update() {
  if (!baseModel) await greet();
  const [wanted, argument] = location.hash.slice(1).split("/");
  const name = Object.hasOwn(PAGES, wanted) ? wanted : "runs";
  for (const page of Object.keys(PAGES)) {
    $(`#${page}-page`).hidden = page !== name;
    $(`nav [href="#${page}"]`).ariaCurrent = String(page === name);
  }
  const context = { argument: argument && decodeURIComponent(argument), baseModel, refresh: () => wake() };
  const [ready] = await Promise.all([refreshLoad(), PAGES[name](context)]);
  report(ready ? "" : "The worker is starting or stopping, so requests are waiting.");
}

function askForKey(problem) {
  $("main").hidden = true;
  $("#sign-in").hidden = false;
  $("#sign-in input").focus();
  report(hasKey() ? problem : "");
}

/** One update at a time, so that a slow answer never overwrites a newer one. */
async function keepFresh() {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      if (!document.hidden) await update();
    } catch (error) {
      if (error.status === 401) return askForKey(error.message);
      report(error.message);
    }
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS))]);
  }
}

$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  useKey($("#sign-in input").value.trim());
};
$("#sign-out").onclick = () => useKey(null);
window.onhashchange = document.onvisibilitychange = () => wake();
keepFresh();
