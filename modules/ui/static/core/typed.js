// A text box whose text lives on the server. What is being typed is never overwritten, only joined.

import { notify, quietly } from "../widgets/notices.js";
import { element, labelled } from "./dom.js";
import { isOffline } from "./server.js";
import { placeIn } from "./splices.js";
import { latestOnly, soon } from "./timing.js";

/** @typedef {{key: string, base: string, text: string, isHeld: boolean, sync: () => Promise<void>}} Field */

export class TypedBox {
  /** @type {Field | null} */
  #field = null;
  /** @type {Set<Field>} also those that it showed earlier, until they are stored */
  #unsaved = new Set();
  #isComposing = false;

  /** @param {import("./session.js").Session} session @param {HTMLTextAreaElement | HTMLInputElement} input */
  constructor(session, input) {
    this.session = session;
    this.input = input;
    const saveSoon = soon(() => quietly(this.save), 300);
    input.addEventListener("input", () => {
      if (this.#field) this.#note(this.#field, input.value);
      saveSoon();
    });
    input.addEventListener("compositionstart", () => this.#setComposing(true));
    input.addEventListener("compositionend", () => this.#setComposing(false));
    session.savers.add(this.save);
    session.server.on("online typed", ({ key, tab }) => {
      const field = this.#field;
      if (field && (key ?? field.key) === field.key && tab !== session.journal.tab) quietly(field.sync);
    });
  }

  save = () => Promise.all([...this.#unsaved].map((field) => field.sync()));

  /** @param {string | null} key @param {string} text what it is believed to hold */
  show(key, text = "") {
    if (key === (this.#field?.key ?? null)) return;
    const early = this.#field ? "" : this.input.value; // typed before there was anything to type into
    this.#field = key ? ([...this.#unsaved].find((field) => field.key === key) ?? this.#newField(key, text)) : null;
    if (this.#field && early) this.#note(this.#field, this.#field.text + early);
    if (this.input.value !== (this.#field?.text ?? "")) this.input.value = this.#field?.text ?? "";
    if (this.#field) quietly(this.#field.sync);
  }

  /**
   * Empties the box for a command that takes its text. If that fails, the text comes back before what is typed since.
   * @param {(text: string, base: string) => Promise<unknown>} command `base` is what the server had of it
   */
  async consume(command) {
    const field = this.#field;
    if (!field || field.isHeld) return;
    const text = field.text;
    field.isHeld = true;
    this.#replace(field, "");
    try {
      await field.sync(); // waits for one that is under way
      await command(text, field.base);
      field.base = "";
    } catch (error) {
      this.#replace(field, text + field.text);
      throw error;
    } finally {
      field.isHeld = false;
      this.#note(field, field.text);
      quietly(field.sync);
    }
  }

  pull() {
    return this.#field?.sync();
  }

  get isSaved() {
    return !this.#unsaved.size;
  }

  /** @param {boolean} isComposing */
  #setComposing(isComposing) {
    this.#isComposing = isComposing;
    if (!isComposing && this.#field) quietly(this.#field.sync);
  }

  /** @param {string} key @param {string} text */
  #newField(key, text) {
    /** @type {Field} */
    const field = { key, base: text, text, isHeld: false, sync: latestOnly(() => this.#sync(field)) };
    return field;
  }

  /** @param {Field} field @param {string} text */
  #note(field, text) {
    field.text = text;
    const base = field.isHeld && text !== field.base ? "" : field.base;
    if (text === base) this.#unsaved.delete(field);
    else this.#unsaved.add(field);
    this.session.journal.write(field.key, text === base ? null : { base, text });
  }

  /** @param {Field} field */
  async #sync(field) {
    const { key, base, text } = field;
    if (field.isHeld) return;
    let answer;
    try {
      answer = await this.session.server.ask("typed/sync", { key, base, text, tab: this.session.journal.tab });
    } catch (error) {
      if (isOffline(error)) throw error;
      // The text stays in its box, and is tried again with the next keystroke.
      if (text !== base && error instanceof Error) notify(error.message);
      this.#unsaved.delete(field);
      return;
    }
    field.base = text;
    if (field.text === text && !this.#isComposing && !field.isHeld) {
      field.base = answer.text;
      this.#replace(field, answer.text);
    } else if (answer.text !== text) quietly(field.sync);
    this.#note(field, field.text);
    if (answer.is_merged && !key.startsWith("draft/"))
      notify("This was also changed in another tab. Both changes are kept.");
  }

  /** @param {Field} field @param {string} text */
  #replace(field, text) {
    const { input } = this;
    field.text = text;
    if (field !== this.#field || input.value === text.replaceAll(/\r\n?/g, "\n")) return;
    const [start, end] = [input.selectionStart, input.selectionEnd].map((place) =>
      placeIn(text, input.value, place ?? 0),
    );
    input.value = text;
    input.setSelectionRange(start, end);
  }
}

/** With its label. @param {import("./session.js").Session} session @param {string} label */
export function typedField(session, label, rows = 1, help = "") {
  const input = rows > 1 ? element("textarea", { rows }) : element("input", { autocomplete: "off" });
  return { typed: new TypedBox(session, input), node: labelled(label, input, help) };
}
