// Shows proposed rewrites of a passage as diffs, until the user accepts one or discards them.

import { box, element, fill } from "../core/dom.js";
import { button } from "../widgets/buttons.js";

const TITLES = { rewrite: "Rewritten", expand: "Expanded", shorten: "Shortened", change: "Changed" };
const TAGS = /** @type {const} */ ({ kept: "span", removed: "del", added: "ins" });

/** @typedef {[kind: keyof typeof TAGS, text: string][]} Difference */
/** @typedef {{task: {tool: keyof typeof TITLES, instruction: string}, texts: string[], differences: Difference[] | null}} Offer */

export class Proposal {
  /** @type {Offer | null} */
  #offer = null;
  #chosen = 0;
  #title = element("h3", { class: "grow" });
  #versions = box("row");
  #text = element("p", { tabindex: 0 });
  #showsChanges = element("input", { type: "checkbox", checked: true, onchange: () => this.#draw() });

  /** @param {import("./commands.js").Commands} commands */
  constructor(commands) {
    this.accept = button("Accept", () => commands.decide(this.#chosen), { class: "primary" });
    this.node = element(
      "section",
      { id: "proposal", class: "card", "aria-label": "Suggestion", hidden: true },
      box("row", this.#title, this.#versions),
      this.#text,
      box(
        "row wrap",
        element("label", { class: "check grow" }, this.#showsChanges, "Show changes"),
        button("Discard", () => commands.decide(null)),
        button("Try again", () => commands.proposeAgain()),
        this.accept,
      ),
    );
  }

  /** @param {Offer | null} offer @param {boolean} isWriting */
  show(offer, isWriting) {
    this.accept.disabled = isWriting;
    if (JSON.stringify(offer) === JSON.stringify(this.#offer)) return;
    if (offer?.texts.length !== this.#offer?.texts.length) {
      this.#chosen = 0;
      const choose = (/** @type {number} */ n) => () => {
        this.#chosen = n;
        this.#draw();
      };
      const versions = offer?.texts.map((_, n) =>
        button(n + 1, choose(n), { class: "plain", "aria-label": `Version ${n + 1}` }),
      );
      fill(this.#versions, versions?.length === 1 ? [] : versions);
    }
    [this.#offer, this.node.hidden] = [offer, !offer];
    this.#draw();
  }

  #draw() {
    if (!this.#offer) return;
    const { task, texts, differences } = this.#offer;
    const pieces = this.#showsChanges.checked && differences?.[this.#chosen];
    const isSame = differences?.[this.#chosen].every(([kind]) => kind === "kept");
    const title = [TITLES[task.tool], task.instruction && `: ${task.instruction}`];
    fill(this.#title, isSame ? "The model changed no word" : title);
    fill(
      this.#text,
      pieces ? pieces.map(([kind, text]) => element(TAGS[kind], {}, text)) : texts[this.#chosen].trim() || "…",
    );
    for (const [n, each] of [...this.#versions.children].entries()) each.ariaPressed = String(n === this.#chosen);
  }
}
