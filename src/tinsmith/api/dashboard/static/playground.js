// One prompt, and the replies of two models side by side.

import { parts } from "./checkpoints.js";
import { $, element, shortId, show } from "./dom.js";
import { api, stream } from "./server.js";

const sides = [...document.querySelectorAll(".side")].map(({ children: [choice, text, note] }) => ({ choice, text, note }));
let running = new AbortController();

function option(checkpoint) {
  const { runId, name } = parts(checkpoint);
  const label = `${name} (${checkpoint.checkpoint_type}, run ${shortId(runId)})`;
  return element("option", { value: checkpoint.tinker_path }, label);
}

export async function refreshPlayground({ baseModel }) {
  const { checkpoints } = await api("checkpoints?limit=200");
  const usable = checkpoints.filter((checkpoint) => checkpoint.base_model === baseModel);
  const defaults = [baseModel, usable[0]?.tinker_path ?? baseModel];
  sides.forEach(({ choice }, i) => {
    const chosen = choice.options.length ? choice.value : defaults[i];
    show(choice, element("option", { value: baseModel }, `${baseModel} (base model)`), ...usable.map(option));
    // A deleted checkpoint leaves the choice empty, so that no other model answers in its name.
    if (choice.value !== chosen) choice.value = chosen;
  });
}

async function answer({ choice, text, note }, route, request, signal) {
  const started = performance.now();
  text.replaceChildren();
  note.textContent = "Sampling…";
  choice.disabled = true;
  try {
    if (!choice.value) throw new Error("Choose a model.");
    let ending = "";
    for await (const { choices: [piece], usage } of stream(route, { ...request, model: choice.value }, signal)) {
      text.append(piece?.delta?.content ?? piece?.text ?? "");
      if (piece?.finish_reason === "length") ending = ", cut off at the limit";
      const seconds = ((performance.now() - started) / 1000).toFixed(1);
      if (usage) note.textContent = `${usage.completion_tokens} tokens in ${seconds} s${ending}`;
    }
  } catch (error) {
    note.textContent = signal.aborted ? "Stopped." : error.message;
  }
  choice.disabled = false;
}

async function compare(event) {
  event.preventDefault();
  const { prompt, mode, temperature, max_tokens, seed } = Object.fromEntries(new FormData(event.target));
  const request = {
    ...(mode === "chat" ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    temperature: Number(temperature),
    max_tokens: Number(max_tokens),
    // Both sides draw with one seed, so that their replies differ only by their weights.
    seed: seed ? Number(seed) : Math.floor(Math.random() * 2 ** 31),
    stream: true,
    stream_options: { include_usage: true },
  };
  const route = mode === "chat" ? "chat/completions" : "completions";
  running = new AbortController();
  setBusy(true);
  await Promise.all(sides.map((side) => answer(side, route, request, running.signal)));
  setBusy(false);
}

function setBusy(busy) {
  $("#ask .primary").disabled = busy;
  $("#stop").disabled = !busy;
}

$("#ask").onsubmit = compare;
$("#stop").onclick = () => running.abort();
for (const { choice, text, note } of sides) choice.onchange = () => (text.textContent = note.textContent = "");
