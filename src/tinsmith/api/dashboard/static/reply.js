// A model's reply, with its thinking and its tool calls set apart from its answer.

import { element } from "./dom.js";

/** A block may still be open, while the reply streams or because it was cut off. */
const BLOCK = /<(think|tool_call)>(.*?)(?:<\/\1>|$)/gs;

function thinking(text) {
  if (!text?.trim()) return null;
  return element("details", { className: "thinking", open: true }, element("summary", {}, "Thinking"), element("pre", {}, text.trim()));
}

/** JSON is indented. Whatever else a model makes of it is shown as it is. */
function indented(text) {
  try {
    return JSON.stringify(JSON.parse(text), null, 2);
  } catch {
    return text.trim();
  }
}

function toolCall(text, name) {
  const title = name ? `Tool call: ${name}` : "Tool call";
  return element("div", { className: "tool-call" }, element("b", {}, title), element("pre", {}, indented(text)));
}

const answer = (text) => (text ? element("pre", { className: "answer" }, text) : null);

function partsOfText(content) {
  // Some templates open the thinking in the prompt, so that the reply only closes it.
  const opensItself = !content.includes("</think>") || content.split("</think>")[0].includes("<think>");
  const text = opensItself ? content : `<think>${content}`;
  const parts = [];
  let end = 0;
  for (const { 0: block, 1: kind, 2: inside, index } of text.matchAll(BLOCK)) {
    parts.push(answer(text.slice(end, index).trim()), kind === "think" ? thinking(inside) : toolCall(inside));
    end = index + block.length;
  }
  return [...parts, answer(end ? text.slice(end).trim() : text)];
}

/** The elements for a message in OpenAI's form. */
export function replyParts({ content, reasoning_content: reasoning, tool_calls: calls = [] }) {
  const called = calls.map((call) => toolCall(call.function.arguments, call.function.name));
  return [thinking(reasoning), ...partsOfText(content), ...called].filter(Boolean);
}

/** Adds a streamed piece to a message. */
export function extend(message, delta) {
  message.content += delta.content ?? "";
  if (delta.reasoning_content) message.reasoning_content = (message.reasoning_content ?? "") + delta.reasoning_content;
  for (const piece of delta.tool_calls ?? []) {
    message.tool_calls ??= [];
    const index = piece.index ?? message.tool_calls.length;
    message.tool_calls[index] ??= { id: piece.id, type: "function", function: { name: "", arguments: "" } };
    message.tool_calls[index].function.name += piece.function?.name ?? "";
    message.tool_calls[index].function.arguments += piece.function?.arguments ?? "";
  }
}
