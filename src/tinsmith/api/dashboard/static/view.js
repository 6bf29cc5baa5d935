// What the user is looking at. All of it lives in the address: `#PAGE/RUN_ID?SETTINGS`.

export function currentView() {
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
  const [page, argument] = path.split("/");
  return { path, page, runId: argument && decodeURIComponent(argument), settings: new URLSearchParams(query) };
}

export const setting = (name) => currentView().settings.get(name);

/** The values of a setting that is a list, or null if it has not been set. */
export function listSetting(name) {
  const { settings } = currentView();
  return settings.has(name) ? settings.getAll(name).filter(Boolean) : null;
}

/** Sets settings without asking for a refresh. This is how a default becomes the user's choice, and then stays. */
export function pin(changes) {
  const { path, settings } = currentView();
  for (const [name, value] of Object.entries(changes)) {
    settings.delete(name);
    if (Array.isArray(value)) {
      for (const item of value.length ? value : [""]) settings.append(name, item);
    } else if ((value ?? "") !== "") {
      settings.set(name, value);
    }
  }
  const wanted = address(path || "runs", settings);
  if (wanted !== location.hash) history.replaceState(null, "", wanted);
}

export function change(changes) {
  pin(changes);
  refresh();
}

export const refresh = () => dispatchEvent(new Event("refresh"));

export function address(path, settings = {}) {
  const query = String(new URLSearchParams(settings));
  return query ? `#${path}?${query}` : `#${path}`;
}

export const runAddress = (runId) => address(`runs/${encodeURIComponent(runId)}`);

/**
 * Ties the named controls within an element to the settings of those names. A change also clears the settings that
 * its control lists in `data-clears`. Returns a function that shows the present settings in the controls.
 */
export function bindControls(parent) {
  const controls = [...parent.querySelectorAll("[name]")];
  for (const control of controls) {
    control.oninput = () => {
      const value = control.type === "checkbox" ? control.checked || null : control.value;
      const cleared = (control.dataset.clears?.split(" ") ?? []).map((name) => [name, null]);
      change({ ...Object.fromEntries(cleared), [control.name]: value });
    };
  }
  return () => {
    for (const control of controls) {
      const value = setting(control.name);
      const beingTyped = control === document.activeElement && control.type === "number";
      if (control.type === "checkbox") control.checked = value !== null;
      else if (!beingTyped) control.value = value ?? control.defaultValue ?? control.options[0]?.value;
    }
  };
}
