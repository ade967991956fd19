// The notebook's bar for find and replace.

import { box, element } from "../core/dom.js";
import { button, iconButton } from "../widgets/buttons.js";

const MAX_HIGHLIGHTS = 2000;

export class Finder {
  #query = element("input", { "aria-label": "Find", placeholder: "Find" });
  #replacement = element("input", { "aria-label": "Replace with", placeholder: "Replace with" });
  #matchCase = element("input", { type: "checkbox" });
  #count = element("span", { class: "faint", role: "status" });

  /**
   * @param {import("./sheet.js").Sheet} sheet
   * @param {() => void} onChange It is called when the highlights must be redrawn.
   */
  constructor(sheet, onChange) {
    this.sheet = sheet;
    this.onChange = onChange;
    this.node = box(
      "finder",
      box(
        "row",
        this.#query,
        this.#count,
        iconButton("up", "Previous match", () => this.#step(-1)),
        iconButton("down", "Next match", () => this.#step(1)),
      ),
      box(
        "row",
        this.#replacement,
        button("Replace", () => this.#replace(false)),
        button("Replace all", () => this.#replace(true)),
      ),
      box(
        "row",
        element("label", { class: "check" }, this.#matchCase, "Match case"),
        iconButton("close", "Close find", () => this.close()),
      ),
    );
    this.node.hidden = true;
    for (const input of [this.#query, this.#matchCase]) input.addEventListener("input", () => this.#step(0));
    this.node.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.close();
      else if (event.key === "Enter" && event.target === this.#query) this.#step(event.shiftKey ? -1 : 1);
      else if (event.key === "Enter" && event.target === this.#replacement) this.#replace(false);
    });
  }

  /** @param {string} word */
  goTo(word) {
    this.sheet.select(0);
    [this.#query.value, this.node.hidden] = [word, false];
    this.#step(0);
  }

  open() {
    const selected = this.sheet.text.slice(...this.sheet.selection);
    if (selected && selected.length < 100 && !selected.includes("\n")) this.#query.value = selected;
    this.node.hidden = false;
    this.#query.focus();
    this.#query.select();
    this.onChange();
  }

  close() {
    this.node.hidden = true;
    this.sheet.input.focus({ preventScroll: true });
    this.onChange();
  }

  /**
   * Returns the matches to highlight, and updates the match count.
   * @returns {import("./sheet.js").Mark[] | null} The result is null while the bar is closed.
   */
  marks() {
    if (this.node.hidden) return null;
    const [found, [cursor]] = [this.#matches(), this.sheet.selection];
    const current = found.findIndex(([start]) => start === cursor);
    this.#count.textContent =
      this.#query.value && (current < 0 ? `${found.length} found` : `${current + 1} of ${found.length}`);
    const first = Math.max(current - MAX_HIGHLIGHTS / 2, 0);
    return found
      .slice(first, first + MAX_HIGHLIGHTS)
      .map(([start, end]) => ({ start, end, style: `background: var(--found${start === cursor ? "-here" : ""})` }));
  }

  #matches() {
    const pattern = new RegExp(
      this.#query.value.replaceAll(/[\\^$.*+?()[\]{}|/]/g, "\\$&"),
      this.#matchCase.checked ? "gu" : "giu",
    );
    return this.#query.value
      ? [...this.sheet.text.matchAll(pattern)].map(({ index, 0: text }) => [index, index + text.length])
      : [];
  }

  /** @param {number} direction -1 selects the previous match, 1 the next, and 0 the first from the cursor on. */
  #step(direction) {
    const [found, [cursor, end]] = [this.#matches(), this.sheet.selection];
    const from = direction && end > cursor ? cursor + 1 : cursor;
    const next =
      direction < 0
        ? (found.findLast(([start]) => start < cursor) ?? found.at(-1))
        : (found.find(([start]) => start >= from) ?? found[0]);
    if (next) {
      this.sheet.select(next[0], next[1]);
      this.sheet.reveal(next[0]);
    }
    this.onChange();
  }

  /** Replaces matches in a single edit, so that one undo restores them all. @param {boolean} isAll */
  #replace(isAll) {
    const { text, selection } = this.sheet;
    const found = this.#matches().filter((match) => isAll || String(match) === String(selection));
    if (found.length) {
      const [start, end] = [found[0][0], found[found.length - 1][1]];
      const parts = found.map(
        ([, after], n) => this.#replacement.value + text.slice(after, found[n + 1]?.[0] ?? after),
      );
      this.sheet.edit({ start, removed: end - start, text: parts.join("") });
    }
    this.#step(0);
  }
}
