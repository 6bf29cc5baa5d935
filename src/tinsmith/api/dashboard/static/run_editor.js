// The dialog that renames, tags and hides a run.

import { $, button } from "./dom.js";
import { runRoute, send } from "./server.js";
import { refresh } from "./view.js";

const dialog = $("#editor");
const form = $("#editor form");
const { name, tags, hide } = form.elements;

function edit(run) {
  name.value = run.name;
  name.placeholder = run.given_name ?? "";
  tags.value = run.tags.join("\n");
  hide.checked = run.hidden;
  $("#editor-problem").textContent = "";
  const before = { name: name.value, tags: tags.value };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const changes = { hidden: hide.checked };
    if (name.value !== before.name) changes.name = name.value;
    if (tags.value !== before.tags) changes.tags = tags.value.split("\n").map((tag) => tag.trim()).filter(Boolean);
    try {
      await send("PATCH", runRoute(run.id), changes);
      dialog.close();
      refresh();
    } catch (error) {
      $("#editor-problem").textContent = error.message;
    }
  };
  dialog.showModal();
}

export const editButton = (run) => button("Edit", () => edit(run));

$("#editor-cancel").onclick = () => dialog.close();
