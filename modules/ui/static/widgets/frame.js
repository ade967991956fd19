// Chat and Notebook share this layout: a collapsible list, the writing area and a side panel.

import { box, element, fill } from "../core/dom.js";
import { recall, remember } from "../core/journal.js";
import { iconButton } from "./buttons.js";

const ROOM_FOR = { list: matchMedia("(min-width: 820px)"), panel: matchMedia("(min-width: 1100px)") };

export class Frame {
  title = element("h2", { class: "title" });
  /** @type {Record<string, HTMLElement>} */
  #toggles = {};

  /** @param {HTMLElement} root @param {{list: HTMLElement, panel: HTMLElement, tools: HTMLElement[], main: HTMLElement[]}} parts */
  constructor(root, { list, panel, tools, main }) {
    this.root = root;
    this.sides = { list, panel };
    for (const side of /** @type {const} */ (["list", "panel"])) {
      const toggle = () => {
        this.show(side, Boolean(this.sides[side].hidden));
        if (ROOM_FOR[side].matches) remember(side, !this.sides[side].hidden);
      };
      const fit = () => this.show(side, ROOM_FOR[side].matches && recall(side) !== false);
      this.#toggles[side] = iconButton(
        side,
        side === "list" ? "Show or hide the list" : "Show or hide the panel",
        toggle,
      );
      ROOM_FOR[side].addEventListener("change", fit);
      fit();
    }
    const writing = box("writing-area", main);
    writing.addEventListener("pointerdown", () => this.closeOverlays());
    root.classList.add("screen");
    fill(
      root,
      list,
      box("main", box("bar", this.#toggles.list, this.title, tools, this.#toggles.panel), writing),
      panel,
    );
  }

  /** @param {"list" | "panel"} side @param {boolean} isShown */
  show(side, isShown) {
    if (isShown) this.closeOverlays();
    this.sides[side].hidden = !isShown;
    this.#toggles[side].ariaExpanded = String(isShown);
  }

  /** Closes the list and the panel if the window is so narrow that they cover the writing area. */
  closeOverlays() {
    for (const side of /** @type {const} */ (["list", "panel"])) {
      if (!ROOM_FOR[side].matches && this.#toggles[side]) this.show(side, false);
    }
  }
}
