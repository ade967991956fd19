// Shows the last continuation's versions under the text, and the phrases that bans removed from it.

import { element, fill, KeyedList } from "../core/dom.js";
import { button } from "../widgets/buttons.js";

export class Continuation {
  #siblings = new KeyedList(
    element("div", { id: "continuations", role: "group", "aria-label": "Versions of the last continuation" }),
  );
  #banned = element("p", { id: "banned" });
  nodes = [this.#siblings.parent, this.#banned];

  /** @param {import("./tab.js").NotebookTab} tab */
  constructor(tab) {
    this.tab = tab;
  }

  /** Lists the removed phrases, each as a link to its position in the text. */
  drawBanned() {
    /** @type {[number, string[]][]} */
    const banned = this.tab.state.banned;
    const { sheet } = this.tab;
    const show = (/** @type {number} */ place) => {
      sheet.input.focus({ preventScroll: true });
      sheet.select(place);
      sheet.reveal(place);
    };
    const links = banned.flatMap(([place, texts]) =>
      texts.map((text) => button(element("del", {}, text.trim()), () => show(place), { class: "link" })),
    );
    fill(this.#banned, links.length > 0 && [element("small", {}, "Bans took back"), ...links]);
  }

  drawSiblings() {
    /** @type {{siblings: [number, string][], version: number[]}} */
    const { siblings, version } = this.tab.state;
    const card = (/** @type {number} */ id, /** @type {string} */ text) =>
      button(text.trim() || "(nothing)", () => this.tab.go(id), { "aria-current": id === version[0] || null });
    const shown =
      siblings.length > 1 ? siblings.map(([id, text]) => /** @type {const} */ ([id, text.slice(0, 400)])) : [];
    this.#siblings.draw(shown.map(([id, text]) => [id, [text, id === version[0]], () => card(id, text)]));
  }
}
