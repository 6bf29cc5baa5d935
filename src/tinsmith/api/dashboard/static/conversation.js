// One side of the playground: a model's turns so far, and sampling its next one.

import { element, show } from "./dom.js";
import { counted } from "./format.js";
import { extend, replyParts } from "./reply.js";
import { stream } from "./server.js";

export class Conversation {
  #turns;
  /** The turns that were answered, as chat messages. */
  #messages = [];

  constructor(turns) {
    this.#turns = turns;
  }

  clear() {
    this.#messages = [];
    this.#turns.replaceChildren();
  }

  /** As a chat, the prompt follows the earlier turns. As plain text, it stands alone. */
  async answer({ chat, system, prompt, options }, signal) {
    if (!chat) this.clear();
    const question = { role: "user", content: prompt };
    const reply = { role: "assistant", content: "" };
    const body = element("div", { className: "reply" });
    const note = element("p", { className: "muted" }, "Sampling…");
    this.#turns.append(element("div", { className: "turn" }, element("pre", { className: "prompt" }, prompt), body, note));
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...this.#messages, question];
    const request = { ...options, ...(chat ? { messages } : { prompt }), stream: true, stream_options: { include_usage: true } };
    const started = performance.now();
    let ending = "";
    try {
      if (!options.model) throw new Error("Choose a model.");
      for await (const { choices, usage } of stream(chat ? "chat/completions" : "completions", request, signal)) {
        const [piece] = choices;
        if (piece) extend(reply, piece.delta ?? { content: piece.text });
        show(body, ...replyParts(reply));
        if (piece?.finish_reason === "length") ending = ", cut off at the limit";
        const seconds = ((performance.now() - started) / 1000).toFixed(1);
        if (usage) note.textContent = `${counted(usage.completion_tokens, "token")} in ${seconds} s${ending}`;
      }
      if (chat) this.#messages.push(question, reply);
      return true;
    } catch (error) {
      note.textContent = `${signal.aborted ? "Stopped." : error.message} This turn is left out of the conversation.`;
      return false;
    }
  }
}
