// Making and updating elements. A string only ever becomes a text node.

export const $ = (selector) => document.querySelector(selector);

/** Children that are null or false are left out. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(isContent));
  return node;
}

const isContent = (child) => (child ?? false) !== false;

export const muted = (text) => element("span", { className: "muted" }, text);
export const button = (label, onclick, properties) => element("button", { type: "button", onclick, ...properties }, label);
export const option = (value, label) => element("option", { value }, label);
export const empty = (text) => element("p", { className: "empty" }, text);

export function chips(entries) {
  const chip = ([name, value]) => element("li", { title: `${name} ${value}` }, muted(`${name} `), String(value));
  return element("ul", { className: "chips" }, ...Object.entries(entries ?? {}).map(chip));
}

/** Changes only what differs, so that a refresh takes away neither focus, nor a selection, nor a scroll position. */
export function show(parent, ...children) {
  patchChildren(parent, element("div", {}, ...children));
}

function patchChildren(parent, draft) {
  const wanted = [...draft.childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const present = parent.childNodes[index];
    if (present) patch(present, node);
    else parent.append(node);
  });
}

function patch(present, wanted) {
  if (present.nodeName !== wanted.nodeName) return present.replaceWith(wanted);
  if (present instanceof Text) {
    if (present.data !== wanted.data) present.data = wanted.data;
    return;
  }
  for (const name of new Set([...present.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === present.getAttribute(name)) continue; // The user opens and closes details.
    if (value === null) present.removeAttribute(name);
    else present.setAttribute(name, value);
  }
  present.onclick = wanted.onclick;
  if (present.type === "checkbox") present.checked = wanted.checked;
  patchChildren(present, wanted);
}
