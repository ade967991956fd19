// Highlights the notebook's text with a tool's selection, search matches or token probabilities, in that priority.

import { element } from "../core/dom.js";
import { tint } from "../core/format.js";
import { recall, remember } from "../core/journal.js";
import { openAlternatives } from "../widgets/chart.js";
import { attempt, quietly } from "../widgets/notices.js";

export class Marks {
  #colours = element("input", { type: "checkbox", checked: recall("colours") });
  node = element(
    "label",
    {
      class: "check",
      title: "The stronger the colour, the less likely the token was. Click one for its alternatives.",
    },
    this.#colours,
    "Colours",
  );

  /** @param {import("./tab.js").NotebookTab} tab */
  constructor(tab) {
    this.tab = tab;
    this.#colours.addEventListener("change", () => {
      remember("colours", this.#colours.checked);
      quietly(tab.mark);
    });
    tab.sheet.node.addEventListener("click", (event) => attempt(() => this.showAlternatives(event)));
  }

  async draw() {
    const { tab } = this;
    const [{ sheet, id }, found] = [tab, tab.tools.marks() ?? tab.finder.marks()];
    if (found || !this.#colours.checked || !id) {
      sheet.marks = found ?? [];
      return;
    }
    if (tab.state?.writing) return;
    const { version, marks } = await tab.session.server.ask("notebook/marks", { id });
    if (!tab.shows(id, version)) return;
    sheet.marks = marks.map((/** @type {number[]} */ [start, end, target, index, share]) => ({
      start,
      end,
      style: tint(share),
      token: { target, index },
    }));
  }

  /** Opens the alternatives for the clicked token, or for the token at the cursor. @param {MouseEvent | null} click */
  showAlternatives(click) {
    const { tab } = this;
    const [{ sheet, id }, [cursor, end]] = [tab, tab.sheet.selection];
    const isUnder = (/** @type {number} */ place) => {
      const at = sheet.rectangle(place);
      return (
        !click ||
        (at &&
          at.left <= click.clientX &&
          click.clientX <= at.right &&
          Math.abs(click.clientY - (at.top + at.bottom) / 2) < at.height)
      );
    };
    const markAt = (/** @type {number} */ place) => sheet.marks.find((mark) => mark.start <= place && place < mark.end);
    const mark = [cursor, cursor - 1].filter(isUnder).map(markAt).find(Boolean);
    if (!mark?.token || cursor !== end) return;
    const { target: node, index } = mark.token;
    const where = {
      within: tab.root,
      at: () => sheet.rectangle(Math.min(mark.start + 1, mark.end - 1)),
      takesFocus: !click,
    };
    return openAlternatives(tab.session, { kind: "notebook", id, ...mark.token }, where, ({ id: token, probability }) =>
      tab.fork({ node, index, token, probability }),
    );
  }
}
