// Shows the last continuation as it streams, its versions under the text, and the phrases that bans removed from it.

import { element, fill, KeyedList } from "../core/dom.js";
import { button } from "../widgets/buttons.js";
import { quietly } from "../widgets/notices.js";

export class Continuation {
  #siblings = new KeyedList(
    element("div", { id: "continuations", role: "group", "aria-label": "Versions of the last continuation" }),
  );
  #banned = element("p", { id: "banned" });
  nodes = [this.#siblings.parent, this.#banned];
  #isFollowed = false;

  /** @param {import("./tab.js").NotebookTab} tab */
  constructor(tab) {
    this.tab = tab;
    tab.session.server.on("wrote", (event) => event.id === tab.id && this.#grow(event));
    for (const name of ["wheel", "touchmove", "mousedown", "keydown"]) {
      const letGo = (/** @type {Event} */ event) => {
        this.#isFollowed &&= event instanceof WheelEvent && event.deltaY >= 0;
      };
      tab.editor.node.addEventListener(name, letGo, { passive: true });
    }
  }

  /** Moves the cursor to the continuation's end, and keeps that in view until the user goes elsewhere. */
  follow() {
    this.#isFollowed = Boolean(this.tab.state.writing);
    if (!this.tab.saver.current.unsaved) this.tab.editor.moveTo(this.#end);
  }

  show() {
    this.#drawSiblings();
    this.#drawBanned();
    if (this.#isFollowed) this.tab.editor.reveal(this.#end);
    this.#isFollowed &&= Boolean(this.tab.state.writing);
  }

  /** @returns {number} */
  get #end() {
    const { start, siblings, version } = this.tab.state;
    return start + (siblings.find((/** @type {number[]} */ [id]) => id === version[0])?.[1].length ?? 0);
  }

  /** @param {{lengths: number[], texts: string[]}} event */
  #grow({ lengths, texts }) {
    const [{ saver, editor }, { writing, siblings, version }] = [this.tab, this.tab.state ?? {}];
    const added = (/** @type {number} */ node) => texts[writing.indexOf(node)] ?? "";
    const splice = writing && { start: this.#end, removed: 0, text: added(version[0]) };
    if (!splice || !saver.current.grow([version[0], lengths[writing.indexOf(version[0])]], splice))
      return quietly(() => saver.catchUp());
    for (const sibling of siblings) sibling[1] += added(sibling[0]);
    this.#drawSiblings();
    if (this.#isFollowed) editor.reveal(this.#end);
  }

  /** Lists the removed phrases, each as a link to its position in the text. */
  #drawBanned() {
    /** @type {[number, string[]][]} */
    const banned = this.tab.state.banned;
    const { editor } = this.tab;
    const show = (/** @type {number} */ place) => {
      editor.moveTo(place);
      editor.view.focus();
    };
    const links = banned.flatMap(([place, texts]) =>
      texts.map((text) => button(element("del", {}, text.trim()), () => show(place), { class: "link" })),
    );
    fill(this.#banned, links.length > 0 && [element("small", {}, "Bans took back"), ...links]);
  }

  #drawSiblings() {
    /** @type {{siblings: [number, string][], version: number[]}} */
    const { siblings, version } = this.tab.state;
    const card = (/** @type {number} */ id, /** @type {string} */ text) =>
      button(text.trim() || "(nothing)", () => this.tab.commands.go(id), { "aria-current": id === version[0] || null });
    const shown =
      siblings.length > 1 ? siblings.map(([id, text]) => /** @type {const} */ ([id, text.slice(0, 400)])) : [];
    this.#siblings.draw(shown.map(([id, text]) => [id, [text, id === version[0]], () => card(id, text)]));
  }
}
