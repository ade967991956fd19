// Controls for a stored record's numbers, switches and choices. Each sends its own change.

import { element, labelled } from "../core/dom.js";
import { attempt } from "./notices.js";

/** @typedef {[value: unknown, label: string][]} Choices */

export class Form {
  /** @type {Map<string, (value: any) => void>} */
  #setters = new Map();
  /** @type {Record<string, any>} */
  #values = {};
  #unanswered = 0;

  /** @param {(fields: Record<string, unknown>) => Promise<unknown>} store */
  constructor(store) {
    this.store = store;
  }

  /** @param {Record<string, any>} values */
  show(values) {
    this.#values = values;
    if (!this.#unanswered) for (const [name, show] of this.#setters) show(values[name]);
  }

  /** @param {string} name @param {unknown} value */
  async #send(name, value) {
    this.#unanswered++;
    await attempt(() => this.store({ [name]: value }));
    this.#unanswered--;
    this.show(this.#values);
  }

  /**
   * Creates a number input, which sends `blank` when it is empty.
   * @param {string} name @param {string} label @param {unknown} blank
   */
  number(name, label, blank, placeholder = "") {
    const input = element("input", { inputmode: "decimal", autocomplete: "off", placeholder });
    let isTyped = false;
    input.oninput = () => {
      isTyped = true;
    };
    input.onchange = () => {
      isTyped = false;
      this.#send(name, input.value.trim() || blank);
    };
    this.#setters.set(name, (value) => {
      const text = placeholder && value === blank ? "" : String(value ?? "");
      if (!isTyped && input.value !== text) input.value = text;
    });
    const node = labelled(label, input);
    node.classList.add("beside");
    return node;
  }

  /** @param {string} name @param {string} label */
  check(name, label) {
    const input = element("input", { type: "checkbox", onchange: () => this.#send(name, input.checked) });
    this.#setters.set(name, (value) => {
      input.checked = Boolean(value);
    });
    return element("label", { class: "check" }, input, label);
  }

  /** @param {string} name @param {string} label @param {Choices} choices */
  choice(name, label, choices) {
    const onchange = () => this.#send(name, choices[select.selectedIndex][0]);
    const select = element(
      "select",
      { onchange },
      choices.map(([, text]) => element("option", {}, text)),
    );
    this.#setters.set(name, (value) => {
      select.selectedIndex = choices.findIndex(([own]) => own === value);
    });
    return labelled(label, select);
  }
}
