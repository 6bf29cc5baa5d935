// Paging through a table whose rows stay where they are when new ones are made.

import { button, element, muted } from "./dom.js";
import { counted, whole } from "./format.js";
import { get } from "./server.js";
import { change, refresh, setting } from "./view.js";

export class Listing {
  #route;
  #noun;
  #limit;
  /** What was made after this moment is only counted, until the user asks for it. */
  #until = null;

  constructor(route, noun, limit) {
    this.#route = route;
    this.#noun = noun;
    this.#limit = limit;
    addEventListener("hashchange", () => (this.#until = null));
  }

  get #offset() {
    return Math.max(0, parseInt(setting("offset")) || 0);
  }

  async read(query) {
    const page = await get(this.#route, { ...query, limit: this.#limit, offset: this.#offset, until: this.#until });
    this.#until = page.until;
    if (!page.total && page.newer) this.#showNewer(); // An empty table has no row to keep in place.
    if (this.#offset && this.#offset >= page.total) this.#move(this.#offset - this.#limit);
    return page;
  }

  #showNewer() {
    this.#until = null;
    refresh();
  }

  #move(offset) {
    change({ offset: offset > 0 ? offset : null });
  }

  /** What stands below the table. */
  footer({ total, newer }) {
    const offset = this.#offset;
    const end = Math.min(offset + this.#limit, total);
    const paged = total > this.#limit;
    const all = counted(total, this.#noun);
    return [
      muted(paged ? `${whole(offset + 1)}–${whole(end)} of ${all}` : all),
      element("span", {}, newer > 0 && button(`Show ${counted(newer, `new ${this.#noun}`)}`, () => this.#showNewer())),
      paged && button("Previous", () => this.#move(offset - this.#limit), { disabled: !offset }),
      paged && button("Next", () => this.#move(end), { disabled: end >= total }),
    ];
  }
}
