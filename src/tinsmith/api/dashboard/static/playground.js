// The same conversation with two models, side by side.

import { Conversation } from "./conversation.js";
import { $, option, show } from "./dom.js";
import { whole } from "./format.js";
import { get } from "./server.js";
import { bindControls, currentView, pin, setting } from "./view.js";

const OFFERED_CHECKPOINTS = 200;
const showControls = bindControls($("#playground"));
const sides = ["left", "right"].map((name) => ({
  name,
  choice: $(`#playground [name=${name}]`),
  conversation: new Conversation($(`#${name}-turns`)),
}));
let models = null;
/** By the name that the server knows each by: its `label`, and the form of `prompt` that its base model takes. */
let offered = new Map();
/** The models and the form of prompt that the conversations so far were held with. */
let heldWith = null;
let running = new AbortController();

async function readCheckpoints(query) {
  const { checkpoints } = await get("dashboard/checkpoints", { ...query, sampleable: true, limit: OFFERED_CHECKPOINTS });
  return checkpoints;
}

/** The newest that match the search, and those already chosen, however old. */
async function readOffers() {
  const checkpoints = await readCheckpoints({ search: setting("search") });
  for (const path of new Set(sides.map(({ name }) => setting(name)))) {
    if (!path?.startsWith("tinker://") || checkpoints.some((one) => one.tinker_path === path)) continue;
    const [runId, , name = ""] = path.slice("tinker://".length).split("/");
    const ofRun = await readCheckpoints({ run_id: runId, search: name.slice(0, 100) });
    checkpoints.push(...ofRun.filter((one) => one.tinker_path === path));
  }
  const offers = models.map(({ name, prompt }) => [name, { label: `${name} (base model)`, prompt }]);
  for (const checkpoint of checkpoints) {
    const step = checkpoint.step === null ? "" : `step ${whole(checkpoint.step)}, `;
    const label = `${checkpoint.name} (${step}${checkpoint.checkpoint_type}) of ${checkpoint.run_name}`;
    offers.push([checkpoint.tinker_path, { label, prompt: models.find(({ name }) => name === checkpoint.sampled_on).prompt }]);
  }
  return new Map(offers.filter(([, { prompt }]) => prompt));
}

const hasTemplates = () => sides.every(({ name }) => offered.get(setting(name))?.prompt !== "text");
const isChat = () => hasTemplates() && setting("mode") !== "text";

export async function refreshPlayground() {
  models ??= (await get("dashboard/models")).models;
  offered = await readOffers();
  if (currentView().page !== "playground") return;
  const names = [...offered.keys()];
  const newest = names.find((name) => name.startsWith("tinker://"));
  pin({ left: setting("left") ?? names[0], right: setting("right") ?? newest ?? names[0] });
  for (const { choice } of sides) {
    const mayBeOpen = choice === document.activeElement;
    if (!mayBeOpen) show(choice, ...[...offered].map(([name, { label }]) => option(name, label)));
  }
  showControls(); // A deleted checkpoint leaves its choice empty, so that no other model answers in its name.
  $("#mode").value = isChat() ? "chat" : "text";
  $("#mode [value=chat]").disabled = !hasTemplates();
  $("#system").hidden = !isChat();
  $("#nothing-to-sample").hidden = names.length > 0;
  $("#playground").hidden = !names.length;
  forgetOtherModels();
}

function forgetOtherModels() {
  const present = JSON.stringify([setting("left"), setting("right"), isChat()]);
  if (present !== heldWith) startAgain();
  heldWith = present;
}

function startAgain() {
  running.abort();
  for (const { conversation } of sides) conversation.clear();
}

async function compare(event) {
  event.preventDefault();
  forgetOtherModels();
  const { system, temperature, max_tokens, seed } = Object.fromEntries(new FormData(event.target));
  const turn = { chat: isChat(), system, prompt: $("#prompt").value };
  const options = {
    temperature: Number(temperature),
    max_tokens: Number(max_tokens),
    // Both sides draw with one seed, so that their replies differ only by their weights.
    seed: seed ? Number(seed) : Math.floor(Math.random() * 2 ** 31),
  };
  running = new AbortController();
  setBusy(true);
  const ask = ({ choice, conversation }) => conversation.answer({ ...turn, options: { ...options, model: choice.value } }, running.signal);
  const answered = await Promise.all(sides.map(ask));
  if (turn.chat && answered.includes(true) && $("#prompt").value === turn.prompt) $("#prompt").value = "";
  setBusy(false);
}

function setBusy(busy) {
  $("#ask .primary").disabled = busy;
  $("#stop").disabled = !busy;
}

$("#ask").onsubmit = compare;
$("#stop").onclick = () => running.abort();
$("#start-again").onclick = startAgain;
