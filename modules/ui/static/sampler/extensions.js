// Lists the installed extensions with their errors, and lets the user enable, disable or reload each.

import { box, element, fill, whenShown } from "../core/dom.js";
import { button } from "../widgets/buttons.js";
import { attempt, quietly } from "../widgets/notices.js";

/** @typedef {{name: string, about: string, is_on: boolean, problem: string | null}} Extension */

/**
 * Builds the list. A successful change reloads every browser tab.
 * @param {import("../core/session.js").Session} session
 */
export function extensionList({ server }) {
  const node = box("stack");
  const row = (/** @type {Extension} */ { name, about, is_on, problem }) => {
    const state = element("small", { role: "status" });
    const turn = async (/** @type {boolean} */ wanted) => {
      fill(state, "Loading…");
      if (!(await attempt(() => server.ask("extension/turn", { name, is_on: wanted })))) await refresh();
    };
    const input = element("input", { type: "checkbox", checked: is_on, onchange: () => turn(input.checked) });
    const reload = button("Reload", () => turn(true), { "aria-label": `Reload ${name}`, hidden: !is_on });
    const failed = is_on ? "It could not be reloaded, and runs as it was:" : "It could not be loaded:";
    return element(
      "li",
      {},
      box(
        "grow",
        element("label", { class: "check" }, input, name),
        element("small", {}, about),
        problem && box("traceback", element("b", { class: "note" }, failed), element("pre", { tabindex: 0 }, problem)),
      ),
      state,
      reload,
    );
  };
  const refresh = async () => {
    const { extensions, folder } = await server.ask("extension/listed");
    fill(
      node,
      element("ul", { class: "rows" }, extensions.map(row)),
      element("small", { class: "grow" }, `Your own go in ${folder}, each as NAME/script.py.`),
    );
  };
  whenShown(node, () => quietly(refresh));
  return node;
}
