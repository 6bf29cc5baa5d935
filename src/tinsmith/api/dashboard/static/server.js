// Requests to the server. Paths are relative, so that a proxy may serve the dashboard under a prefix.

const KEY = "tinsmith-key";
const TIMEOUT_MILLISECONDS = 30_000;

export const hasKey = () => KEY in sessionStorage;

/** Reloading leaves nothing of the previous user on the page. */
export function useKey(key) {
  if (key) sessionStorage.setItem(KEY, key);
  else sessionStorage.removeItem(KEY);
  location.reload();
}

async function request(path, options) {
  const headers = hasKey() ? { "X-API-Key": sessionStorage.getItem(KEY) } : {};
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw Object.assign(new Error("The server does not answer."), { unanswered: true });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.detail ?? body.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function json(path, options) {
  const response = await request(`api/v1/${path}`, { ...options, signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  return response.json();
}

/** Parameters without a value are left out. */
export function get(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return json(given.length ? `${path}?${new URLSearchParams(given)}` : path);
}

export const send = (method, path, body) => json(path, { method, body: JSON.stringify(body) });

export const runRoute = (runId) => `training_runs/${encodeURIComponent(runId)}`;

/** The server-sent events of an OpenAI route. */
export async function* stream(path, body, signal) {
  const response = await request(`v1/${path}`, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (unfinished + piece.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const content = JSON.parse(event.slice("data: ".length));
      if (content.error) throw new Error(content.error.message);
      yield content;
    }
  }
  throw new Error("The reply broke off.");
}
