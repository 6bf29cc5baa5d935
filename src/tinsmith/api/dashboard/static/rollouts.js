// The sample rollouts that a run's script has logged, one step at a time.

import { $, chips, element, muted, option, show } from "./dom.js";
import { number, whole } from "./format.js";
import { replyParts } from "./reply.js";
import { get, runRoute } from "./server.js";
import { bindControls, currentView, pin, setting } from "./view.js";

const showControls = bindControls($("#rollouts"));
let shown = null;

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** A prompt is a text, or a list of chat messages. */
function promptParts(prompt) {
  const messages = Array.isArray(prompt) ? prompt : [prompt];
  const part = (message) =>
    element("pre", { className: "prompt" }, message?.role ? muted(`${asText(message.role)}: `) : null, asText(message?.content ?? message));
  return messages.map(part);
}

function rollout({ prompt = [], reply = "", ...others }) {
  const facts = Object.entries(others).map(([name, value]) => [name, typeof value === "number" ? number(value) : asText(value)]);
  return element(
    "article",
    {},
    element("div", {}, ...promptParts(prompt)),
    element("div", {}, ...replyParts({ content: asText(reply) })),
    chips(Object.fromEntries(facts)),
  );
}

export async function refreshRollouts(run) {
  const key = () => JSON.stringify([run.id, run.revision, setting("rollouts")]);
  const wanted = key();
  if (wanted === shown) return;
  const { steps, step, rollouts } = await get(`${runRoute(run.id)}/rollouts`, { step: setting("rollouts") });
  if (key() !== wanted || currentView().runId !== run.id) return;
  pin({ rollouts: step }); // Later steps must not replace the text that is being read.
  shown = key();
  $("#rollouts").hidden = !steps.length;
  show($("#rollouts select"), ...steps.map((one) => option(one, whole(one))));
  showControls();
  show($("#rollout-list"), ...rollouts.map(rollout));
}
