// The History page lists every version of the notebook, newest first.

import { element, isShown, KeyedList, whenShown } from "../core/dom.js";
import { count } from "../core/format.js";
import { coalesce } from "../core/timing.js";
import { button } from "../widgets/buttons.js";
import { quietly } from "../widgets/notices.js";

/** @typedef {{id: number, is_generated: boolean, text: string, removed: number}} Version */

export class History {
  #entries = new KeyedList(element("ul", { id: "history", "aria-label": "Versions of the notebook" }));
  node = this.#entries.parent;
  #shown = 50;

  /** @param {import("./tab.js").NotebookTab} tab */
  constructor(tab) {
    this.tab = tab;
    this.refresh = coalesce(() => this.#refresh());
    whenShown(this.node, () => quietly(this.refresh));
  }

  async #refresh() {
    const { tab } = this;
    if (!isShown(this.node) || !tab.state) return;
    const { nodes, has_more } = await tab.session.server.ask("notebook/history", { id: tab.id, shown: this.#shown });
    const isCurrent = (/** @type {Version} */ { id }) => id === tab.state?.version[0];
    const entry = (/** @type {Version} */ each) => {
      const kind = each.is_generated
        ? "Generated"
        : each.removed
          ? `${count(each.removed)} characters ${each.text ? "replaced" : "deleted"}`
          : "Typed";
      const label = [element("small", {}, kind), element("span", {}, each.text)];
      return element(
        "li",
        {},
        button(label, () => tab.commands.go(each.id), { class: "plain", "aria-current": isCurrent(each) || null }),
      );
    };
    const showMore = () => {
      this.#shown *= 4;
      return this.refresh();
    };
    const last = () =>
      element(
        "li",
        { class: "faint" },
        has_more ? button("Show older versions", showMore, { class: "plain" }) : "The beginning",
      );
    this.#entries.draw([
      ...nodes.map((/** @type {Version} */ each) => [each.id, [each, isCurrent(each)], () => entry(each)]),
      ["last", has_more, last],
    ]);
  }
}
