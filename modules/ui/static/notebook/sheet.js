// The notebook's editor. A keystroke gets slower as a textarea grows, so the textarea ("the box") holds only the
// paragraphs around the selection, and the rest is plain blocks above and below it. A copy of 
// behind the box, and provides its height and its highlights.

import { arrange, box, element } from "../core/dom.js";
import { applied, difference, moved } from "../core/splices.js";

const WHOLE = 12_000; // A text of up to this many characters is kept entirely in the box.
const MARGIN = 1200; // The box holds at least this many characters on each side of the selection.
const BLOCK = 3000;
const UNSPACED = "\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}";
const WORD = new RegExp(`[${UNSPACED}]|[\\p{L}\\p{N}][^\\s${UNSPACED}]*`, "gu");

/** @typedef {import("../core/splices.js").Splice} Splice */
/** @typedef {{start: number, end: number, style: string, token?: {target: number, index: number}}} Mark */
/** @typedef {{start: number, text: string, node: HTMLElement, words?: number}} Block */

/**
 * Returns the next line start at or after `from`, or a word start if the line is very long.
 * @param {string} text @param {number} from
 */
function edge(text, from) {
  if (from <= 0 || from >= text.length) return Math.min(Math.max(from, 0), text.length);
  const near = text.slice(from - 1, from + BLOCK);
  if (from + BLOCK >= text.length && !near.includes("\n")) return text.length;
  return from - 1 + (near.indexOf("\n") + 1 || near.indexOf(" ") + 1 || near.search(/[^\udc00-\udfff]$/u));
}

/** A sequence of text blocks. Only blocks that have changed are rebuilt. */
class Blocks {
  node = box("blocks");
  /** @type {Block[]} */
  blocks = [];
  /** @type {Map<string, Block[]>} */
  #byLook = new Map();

  /** @param {string[]} texts @param {number} start @param {Mark[]} marks They must be sorted by position. */
  draw(texts, start, marks) {
    const old = this.#byLook;
    let [at, next] = [start, 0];
    this.#byLook = new Map();
    this.blocks = texts.map((text) => {
      while (marks[next]?.end <= at) next++;
      const own = [];
      for (let n = next; marks[n]?.start < at + text.length; n++)
        own.push({ ...marks[n], start: Math.max(marks[n].start - at, 0), end: marks[n].end - at });
      const look = own.length ? text + JSON.stringify(own) : text;
      const block = old.get(look)?.shift() ?? { start: at, text, node: Blocks.#build(text, own) };
      this.#byLook.set(look, [...(this.#byLook.get(look) ?? []), block]);
      [block.start, at] = [at, at + text.length];
      return block;
    });
    arrange(
      this.node,
      this.blocks.map(({ node }) => node),
    );
  }

  /** @param {string} text @param {Mark[]} marks */
  static #build(text, marks) {
    const node = element("div");
    let at = 0;
    for (const { start, end, style } of marks) {
      if (start < at) continue;
      node.append(text.slice(at, start), element("span", { style }, text.slice(start, end)));
      at = end;
    }
    node.append(text ? text.slice(at) : "\n");
    return node;
  }

  words() {
    for (const block of this.blocks) block.words ??= block.text.match(WORD)?.length ?? 0;
    return this.blocks.reduce((sum, { words = 0 }) => sum + words, 0);
  }
}

export class Sheet {
  input = element("textarea", {
    "aria-label": "Notebook text",
    placeholder: "Write something. Generate (Ctrl+Enter) goes on from the cursor. Select a passage to rewrite it.",
  });
  #rows = { before: new Blocks(), copy: new Blocks(), after: new Blocks() };
  node = element("div", { id: "sheet", tabindex: -1 });
  #before = "";
  #own = "";
  #joint = ""; // This is the line break between the box and the blocks after it, if there is one.
  #after = "";
  /** @type {Mark[]} */
  #marks = [];
  #sight = element("div", { class: "sight", hidden: true }, element("span", {}, "The model's sight begins here"));
  /** @type {number | null} */
  #sightPlace = null;
  #isHeld = false; // The box must not move during a drag or IME composition, which a new value would cancel.

  /** @param {(splice: Splice) => void} onEdit */
  constructor(onEdit) {
    const [{ input, node }, { before, copy, after }] = [this, this.#rows];
    this.onEdit = onEdit;
    copy.node.ariaHidden = "true";
    const column = box("column", before.node, box("window", copy.node, input), after.node, this.#sight);
    node.append(column);
    new ResizeObserver(() => this.markSight(this.#sightPlace)).observe(column);
    input.addEventListener("input", () => {
      const splice = difference(this.#own, input.value, input.selectionEnd);
      splice.start += this.#before.length;
      this.#own = input.value;
      this.#changed(splice);
      this.#keepRoom();
      if (splice.removed || splice.text) onEdit(splice);
    });
    input.addEventListener("scroll", () => input.scrollTo(0, 0));
    input.addEventListener("keyup", () => this.#keepRoom());
    input.addEventListener("keydown", (event) => this.#onKey(event));
    input.addEventListener("compositionstart", () => this.#hold(true));
    input.addEventListener("compositionend", () => this.#hold(false));
    node.addEventListener("mousedown", (event) => this.#onPress(event));
    this.#frame(0, 0);
  }

  get text() {
    return this.#before + this.#own + this.#joint + this.#after;
  }

  get length() {
    return this.#before.length + this.#own.length + this.#joint.length + this.#after.length;
  }

  get selection() {
    return [this.input.selectionStart, this.input.selectionEnd].map((place) => this.#before.length + place);
  }

  get hasTextAfter() {
    return /\S/.test(this.#own.slice(this.input.selectionEnd)) || /\S/.test(this.#after);
  }

  /** @param {number | null} place */
  markSight(place) {
    const at = place === null ? undefined : this.rectangle(place);
    [this.#sightPlace, this.#sight.hidden] = [place, !at];
    if (at) this.#sight.style.top = `${at.top - (this.#sight.parentElement?.getBoundingClientRect().top ?? 0)}px`;
  }

  get marks() {
    return this.#marks;
  }

  set marks(marks) {
    if (!marks.length && !this.#marks.length) return;
    this.#marks = marks;
    this.#draw();
  }

  words() {
    return Object.values(this.#rows).reduce((sum, row) => sum + row.words(), 0);
  }

  /** @param {number} start */
  select(start, end = start) {
    this.#frame(start, end);
  }

  /** Applies a change that the user did not type. The selection keeps its place in the text. @param {Splice} splice */
  apply(splice) {
    const [start, end] = this.selection.map((place) => moved(place, splice));
    const at = splice.start - this.#before.length;
    if (at >= 0 && at + splice.removed <= this.#own.length && splice.text.length < WHOLE) {
      this.input.setRangeText(splice.text, at, at + splice.removed);
      this.input.setSelectionRange(start - this.#before.length, end - this.#before.length);
      this.#own = this.input.value;
      this.#changed(splice);
      this.#keepRoom();
    } else {
      this.#moveMarks(splice);
      this.#frame(start, end, applied(this.text, splice));
    }
  }

  /** Applies a change and reports it as the user's own edit. @param {Splice} splice */
  edit(splice) {
    this.apply(splice);
    this.onEdit(splice);
  }

  /** Returns the screen rectangle of the character at `place`, or of the last one at the end. @param {number} place */
  rectangle(place) {
    const block = this.#blocks().findLast(({ start }) => start <= place);
    if (!block) return undefined;
    const [texts, range] = [document.createTreeWalker(block.node, NodeFilter.SHOW_TEXT), new Range()];
    let left = Math.max(Math.min(place - block.start, block.text.length - 1), 0);
    for (let text = texts.nextNode(); text instanceof Text; left -= text.length, text = texts.nextNode()) {
      if (left >= text.length) continue;
      range.setStart(text, left);
      range.setEnd(text, left + 1);
      return range.getClientRects()[0] ?? block.node.getBoundingClientRect();
    }
  }

  /** @param {number} place */
  reveal(place) {
    const [at, view] = [this.rectangle(place), this.node.getBoundingClientRect()];
    if (!at) return;
    if (at.top < view.top || at.top > view.bottom) this.node.scrollTop += at.top - view.top - view.height / 2;
    else if (at.bottom + 80 > view.bottom) this.node.scrollTop += at.bottom + 80 - view.bottom;
  }

  #blocks() {
    return Object.values(this.#rows).flatMap(({ blocks }) => blocks);
  }

  /** Updates the marks and blocks after a change inside the box. @param {Splice} splice */
  #changed(splice) {
    this.#moveMarks(splice);
    for (const block of this.#rows.after.blocks) block.start += splice.text.length - splice.removed;
    this.#drawCopy();
  }

  /** @param {Splice} splice */
  #moveMarks(splice) {
    const { start, removed, text } = splice;
    this.#sightPlace &&= moved(this.#sightPlace, splice);
    this.#marks = this.#marks.filter((mark) => mark.end <= start || mark.start >= start + removed);
    for (const mark of this.#marks) {
      if (mark.start >= start)
        [mark.start, mark.end] = [mark.start + text.length - removed, mark.end + text.length - removed];
    }
  }

  /** @param {boolean} isHeld */
  #hold(isHeld) {
    this.#isHeld = isHeld;
    this.#keepRoom();
  }

  /** Moves the box if the selection nears its edge, or if it holds far more than it needs. */
  #keepRoom() {
    const { selectionStart: start, selectionEnd: end } = this.input;
    const isNearEdge = (this.#before && start < MARGIN / 3) || (this.#after && this.#own.length - end < MARGIN / 3);
    const isTooLarge = this.length > WHOLE && this.#own.length - (end - start) > 2 * (MARGIN + BLOCK) + MARGIN;
    if (!this.#isHeld && (isNearEdge || isTooLarge)) this.#frame(this.selection[0], this.selection[1]);
  }

  /** Puts the box around a selection. @param {number} start @param {number} end */
  #frame(start, end, text = this.text) {
    const [{ input }, { scrollTop }] = [this, this.node];
    let [from, to] = [0, text.length];
    if (text.length > WHOLE) {
      const earlier = text.lastIndexOf("\n", start - MARGIN) + 1;
      from =
        start - earlier <= MARGIN + BLOCK
          ? start > MARGIN
            ? earlier
            : 0
          : Math.min(edge(text, start - MARGIN - BLOCK), start - MARGIN);
      to = edge(text, end + MARGIN);
    }
    this.#joint = to < text.length && text[to - 1] === "\n" ? "\n" : "";
    [this.#before, this.#own, this.#after] = [
      text.slice(0, from),
      text.slice(from, to - this.#joint.length),
      text.slice(to),
    ];
    const direction = input.selectionDirection;
    if (input.value !== this.#own) input.value = this.#own;
    input.setSelectionRange(start - from, end - from, direction);
    this.#draw();
    this.node.scrollTop = scrollTop;
  }

  #draw() {
    const cut = (/** @type {string} */ text) => {
      const parts = [];
      for (let at = 0; at < text.length; at += parts[parts.length - 1].length)
        parts.push(text.slice(at, edge(text, at + BLOCK)));
      return parts;
    };
    this.#rows.before.draw(cut(this.#before), 0, this.#marks);
    this.#rows.after.draw(cut(this.#after), this.length - this.#after.length, this.#marks);
    this.#drawCopy();
  }

  #drawCopy() {
    const lines = this.#own.split("\n").map((line, n, { length }) => (n < length - 1 ? `${line}\n` : line));
    this.#rows.copy.draw(lines, this.#before.length, this.#marks);
  }

  /** Handles the keys that move or select beyond the box. @param {KeyboardEvent} event */
  #onKey(event) {
    const { key, ctrlKey, metaKey, shiftKey, altKey } = event;
    if ((key === "PageDown" || key === "PageUp") && !ctrlKey) return this.#turnPage(event);
    const end = { Home: 0, End: this.length, ...(metaKey && { ArrowUp: 0, ArrowDown: this.length }) }[key];
    if (!(ctrlKey || metaKey) || altKey || (key !== "a" && end === undefined))
      return event.repeat ? this.#keepRoom() : undefined;
    event.preventDefault();
    if (end === undefined) return this.select(0, this.length);
    this.#selectBetween(shiftKey ? this.selection[Number(!end)] : end, end);
    this.reveal(end);
  }

  /** @param {KeyboardEvent} event */
  #turnPage(event) {
    const [isDown, { node }] = [event.key === "PageDown", this];
    const [anchor, cursor] = isDown ? this.selection : this.selection.toReversed();
    event.preventDefault();
    this.reveal(cursor);
    const [at, top] = [this.rectangle(cursor), node.scrollTop];
    node.scrollTop += (isDown ? 0.85 : -0.85) * node.clientHeight;
    const found = at && node.scrollTop !== top ? this.#placeAt(at.left, (at.top + at.bottom) / 2) : undefined;
    const place = found ?? (isDown ? this.length : 0);
    this.#selectBetween(event.shiftKey ? anchor : place, place);
  }

  /** @param {number} one @param {number} other */
  #selectBetween(one, other) {
    this.select(Math.min(one, other), Math.max(one, other));
  }

  /** @param {number} x @param {number} y */
  #placeAt(x, y) {
    this.input.style.pointerEvents = "none"; // The hit test must reach the copy behind the box.
    const found = document.caretPositionFromPoint?.(x, y);
    this.input.style.pointerEvents = "";
    return this.#placeOf(found?.offsetNode, found?.offset);
  }

  /** Lets the browser select in the plain blocks, then moves the box to that selection. @param {MouseEvent} press */
  #onPress({ target, shiftKey, offsetX, clientX, clientY }) {
    const anchor = this.selection[0];
    const takeOver = () => {
      const picked = getSelection();
      const places = [
        this.#placeOf(picked?.anchorNode, picked?.anchorOffset),
        this.#placeOf(picked?.focusNode, picked?.focusOffset),
      ];
      const isBelow = clientY > this.#rows.after.node.getBoundingClientRect().bottom;
      const [first = isBelow ? this.length : anchor, second = first] = places;
      if (shiftKey) this.#selectBetween(anchor, this.#placeAt(clientX, clientY) ?? second);
      else this.#selectBetween(first, second);
      this.input.focus({ preventScroll: true });
    };
    if (target === this.node && offsetX >= this.node.clientWidth) return; // The press is on the scroll bar.
    this.#isHeld = true;
    const release = () => {
      this.#isHeld = false;
      if (target === this.input) this.#keepRoom();
      else takeOver();
    };
    addEventListener("mouseup", release, { once: true });
  }

  /** @param {Node | null | undefined} node */
  #placeOf(node, offset = 0) {
    const block = node && this.#blocks().find((each) => each.node.contains(node));
    if (!block) return undefined;
    const range = new Range();
    range.setStart(block.node, 0);
    range.setEnd(node, offset);
    return block.start + Math.min(range.toString().length, block.text.length);
  }
}
