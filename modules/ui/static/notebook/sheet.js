// The notebook's editor. A keystroke gets slower as a textarea grows, so the textarea ("the box") holds only the
// paragraphs around the selection, and the rest is plain blocks above and below it. A copy of the box's text lies
// behind the box, and provides its height and its highlights.

import { arrange, box, element } from "../core/dom.js";
import { applySplice, difference, mapPosition } from "../core/splices.js";

const SHORT_TEXT = 12_000; // A text of up to this many characters is kept entirely in the box.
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
function nextBreak(text, from) {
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
  #cache = new Map();

  /** @param {string[]} texts @param {number} start @param {Mark[]} marks They must be sorted by position. */
  draw(texts, start, marks) {
    const old = this.#cache;
    let [at, next] = [start, 0];
    this.#cache = new Map();
    this.blocks = texts.map((text) => {
      while (marks[next]?.end <= at) next++;
      const own = [];
      for (let n = next; marks[n]?.start < at + text.length; n++)
        own.push({ ...marks[n], start: Math.max(marks[n].start - at, 0), end: marks[n].end - at });
      const key = own.length ? text + JSON.stringify(own) : text;
      const block = old.get(key)?.shift() ?? { start: at, text, node: Blocks.#build(text, own) };
      this.#cache.set(key, [...(this.#cache.get(key) ?? []), block]);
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
  #boxText = "";
  #gap = ""; // This is the line break between the box and the blocks after it, if there is one.
  #after = "";
  /** @type {Mark[]} */
  #marks = [];
  #marker = element("div", { class: "sight", hidden: true }, element("span", {}, "The model's sight begins here"));
  /** @type {number | null} */
  #contextStart = null;
  #isPinned = false; // The box must not move during a drag or IME composition, which a new value would cancel.

  /** @param {(splice: Splice) => void} onEdit */
  constructor(onEdit) {
    const [{ input, node }, { before, copy, after }] = [this, this.#rows];
    this.onEdit = onEdit;
    copy.node.ariaHidden = "true";
    const column = box("column", before.node, box("window", copy.node, input), after.node, this.#marker);
    node.append(column);
    new ResizeObserver(() => this.markContextStart(this.#contextStart)).observe(column);
    input.addEventListener("input", () => {
      const splice = difference(this.#boxText, input.value, input.selectionEnd);
      splice.start += this.#before.length;
      this.#boxText = input.value;
      this.#changed(splice);
      this.#keepMargin();
      if (splice.removed || splice.text) onEdit(splice);
    });
    input.addEventListener("scroll", () => input.scrollTo(0, 0));
    input.addEventListener("keyup", () => this.#keepMargin());
    input.addEventListener("keydown", (event) => this.#onKey(event));
    input.addEventListener("compositionstart", () => this.#pin(true));
    input.addEventListener("compositionend", () => this.#pin(false));
    node.addEventListener("mousedown", (event) => this.#onPress(event));
    this.#moveBox(0, 0);
  }

  get text() {
    return this.#before + this.#boxText + this.#gap + this.#after;
  }

  get length() {
    return this.#before.length + this.#boxText.length + this.#gap.length + this.#after.length;
  }

  get selection() {
    return [this.input.selectionStart, this.input.selectionEnd].map((place) => this.#before.length + place);
  }

  get hasTextAfter() {
    return /\S/.test(this.#boxText.slice(this.input.selectionEnd)) || /\S/.test(this.#after);
  }

  /** @param {number | null} place */
  markContextStart(place) {
    const at = place === null ? undefined : this.rectangle(place);
    [this.#contextStart, this.#marker.hidden] = [place, !at];
    if (at) this.#marker.style.top = `${at.top - (this.#marker.parentElement?.getBoundingClientRect().top ?? 0)}px`;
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
    this.#moveBox(start, end);
  }

  /** Applies a change that the user did not type. The selection keeps its place in the text. @param {Splice} splice */
  apply(splice) {
    const [start, end] = this.selection.map((place) => mapPosition(place, splice));
    const at = splice.start - this.#before.length;
    if (at >= 0 && at + splice.removed <= this.#boxText.length && splice.text.length < SHORT_TEXT) {
      this.input.setRangeText(splice.text, at, at + splice.removed);
      this.input.setSelectionRange(start - this.#before.length, end - this.#before.length);
      this.#boxText = this.input.value;
      this.#changed(splice);
      this.#keepMargin();
    } else {
      this.#moveMarks(splice);
      this.#moveBox(start, end, applySplice(this.text, splice));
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
    this.#contextStart &&= mapPosition(this.#contextStart, splice);
    this.#marks = this.#marks.filter((mark) => mark.end <= start || mark.start >= start + removed);
    for (const mark of this.#marks) {
      if (mark.start >= start)
        [mark.start, mark.end] = [mark.start + text.length - removed, mark.end + text.length - removed];
    }
  }

  /** @param {boolean} isPinned */
  #pin(isPinned) {
    this.#isPinned = isPinned;
    this.#keepMargin();
  }

  /** Moves the box if the selection nears its edge, or if it holds far more than it needs. */
  #keepMargin() {
    const { selectionStart: start, selectionEnd: end } = this.input;
    const isNearEdge = (this.#before && start < MARGIN / 3) || (this.#after && this.#boxText.length - end < MARGIN / 3);
    const isTooLarge = this.length > SHORT_TEXT && this.#boxText.length - (end - start) > 2 * (MARGIN + BLOCK) + MARGIN;
    if (!this.#isPinned && (isNearEdge || isTooLarge)) this.#moveBox(this.selection[0], this.selection[1]);
  }

  /** Puts the box around a selection. @param {number} start @param {number} end */
  #moveBox(start, end, text = this.text) {
    const [{ input }, { scrollTop }] = [this, this.node];
    let [from, to] = [0, text.length];
    if (text.length > SHORT_TEXT) {
      const earlier = text.lastIndexOf("\n", start - MARGIN) + 1;
      from =
        start - earlier <= MARGIN + BLOCK
          ? start > MARGIN
            ? earlier
            : 0
          : Math.min(nextBreak(text, start - MARGIN - BLOCK), start - MARGIN);
      to = nextBreak(text, end + MARGIN);
    }
    this.#gap = to < text.length && text[to - 1] === "\n" ? "\n" : "";
    [this.#before, this.#boxText, this.#after] = [
      text.slice(0, from),
      text.slice(from, to - this.#gap.length),
      text.slice(to),
    ];
    const direction = input.selectionDirection;
    if (input.value !== this.#boxText) input.value = this.#boxText;
    input.setSelectionRange(start - from, end - from, direction);
    this.#draw();
    this.node.scrollTop = scrollTop;
  }

  #draw() {
    const cut = (/** @type {string} */ text) => {
      const parts = [];
      for (let at = 0; at < text.length; at += parts[parts.length - 1].length)
        parts.push(text.slice(at, nextBreak(text, at + BLOCK)));
      return parts;
    };
    this.#rows.before.draw(cut(this.#before), 0, this.#marks);
    this.#rows.after.draw(cut(this.#after), this.length - this.#after.length, this.#marks);
    this.#drawCopy();
  }

  #drawCopy() {
    const lines = this.#boxText.split("\n").map((line, n, { length }) => (n < length - 1 ? `${line}\n` : line));
    this.#rows.copy.draw(lines, this.#before.length, this.#marks);
  }

  /** Handles the keys that move or select beyond the box. @param {KeyboardEvent} event */
  #onKey(event) {
    const { key, ctrlKey, metaKey, shiftKey, altKey } = event;
    if ((key === "PageDown" || key === "PageUp") && !ctrlKey) return this.#scrollPage(event);
    const end = { Home: 0, End: this.length, ...(metaKey && { ArrowUp: 0, ArrowDown: this.length }) }[key];
    if (!(ctrlKey || metaKey) || altKey || (key !== "a" && end === undefined))
      return event.repeat ? this.#keepMargin() : undefined;
    event.preventDefault();
    if (end === undefined) return this.select(0, this.length);
    this.#selectBetween(shiftKey ? this.selection[Number(!end)] : end, end);
    this.reveal(end);
  }

  /** @param {KeyboardEvent} event */
  #scrollPage(event) {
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
    this.#isPinned = true;
    const release = () => {
      this.#isPinned = false;
      if (target === this.input) this.#keepMargin();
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
