// Signing in, choosing the page from the address, and keeping it fresh.

import { refreshCheckpoints } from "./checkpoints.js";
import { refreshComparison } from "./comparison.js";
import { $ } from "./dom.js";
import { bannerTimer, Watch } from "./health.js";
import { refreshLoad } from "./load.js";
import { refreshPlayground } from "./playground.js";
import { refreshRun } from "./run.js";
import { get, hasKey, useKey } from "./server.js";
import { currentView, refresh } from "./view.js";

const REFRESH_MILLISECONDS = 2000;
const TABS = { runs: refreshComparison, checkpoints: () => refreshCheckpoints(), playground: refreshPlayground };
let shownPath = null;
let greeted = false;

async function greet() {
  const [capabilities, key] = await Promise.all([get("get_server_capabilities"), get("auth/apikey/me")]);
  const models = capabilities.supported_models.map((model) => model.model_name).join(", ");
  $("#serving").textContent = hasKey() ? `${models} · ${key.name}` : models;
  $("#sign-out").hidden = !hasKey();
  greeted = true;
}

function showSections(page) {
  for (const section of document.querySelectorAll("[data-pages]")) {
    section.hidden = !section.dataset.pages.split(" ").includes(page);
  }
}

async function refreshPage() {
  const { path, page, runId } = currentView();
  const tab = Object.hasOwn(TABS, page) ? page : "runs";
  const ofOneRun = tab === "runs" && Boolean(runId);
  for (const name of Object.keys(TABS)) $(`#tab-${name}`).ariaCurrent = String(name === tab);
  // Pages share sections, which must not show one run's figures under another's address.
  if (path !== shownPath) showSections(null);
  await (ofOneRun ? refreshRun(runId) : TABS[tab]());
  showSections(ofOneRun ? "run" : tab);
  shownPath = path || tab;
  rememberTab();
}

/** Each tab leads back to what was last looked at under it. */
function rememberTab() {
  const { page, runId } = currentView();
  if (Object.hasOwn(TABS, page) && !runId) $(`#tab-${page}`).href = location.hash;
}

async function refreshHeader() {
  await Promise.all([refreshLoad(), greeted || greet()]);
}

function askForKey(problem) {
  clearInterval(bannerTimer);
  $("nav").hidden = true;
  $("main").hidden = true;
  $("#sign-in").hidden = false;
  $("#sign-in input").focus();
  $("#problem").textContent = problem;
  $("#problem").hidden = !hasKey();
}

/** One update at a time, so that a slow answer never overwrites a newer one. `event` asks for the next at once. */
async function keepFresh(update, event) {
  const watch = new Watch();
  let wake;
  addEventListener(event, () => wake());
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    if (!document.hidden) await watch.run(update);
    if (watch.error?.status === 401) return askForKey(watch.error.message);
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS))]);
  }
}

$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  useKey($("#sign-in input").value.trim());
};
$("#sign-out").onclick = () => useKey(null);
for (const event of ["hashchange", "visibilitychange"]) addEventListener(event, refresh);
addEventListener("refresh", rememberTab);
keepFresh(refreshPage, "refresh");
keepFresh(refreshHeader, "visibilitychange");
