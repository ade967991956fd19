// Keeps Gradio's controls in sync with the server's settings, whether the user, an extension or a tab changes them.

import { byId } from "../core/dom.js";
import { restoreEmptied, Settings } from "../core/settings.js";

/** @typedef {import("../core/settings.js").Value} Value */

export class GradioControls {
  /** @type {Settings | null} */
  #settings = null;
  /** @type {import("../core/settings.js").Fields} */
  #fields = {};
  /** @type {Map<string, Value>} */
  #pending = new Map();
  /** @type {Map<string, Value[]>} Gradio reports the values that it was given as if they were changes. */
  #echoes = new Map();

  /** @param {import("../core/session.js").Session} session */
  constructor(session) {
    this.session = session;
  }

  /**
   * @param {import("../core/settings.js").Fields} fields
   * @param {(event: string) => void} trigger It makes Gradio call `updates`.
   */
  connect(fields, trigger) {
    const settings = new Settings(this.session, byId("sampler-tab"));
    [this.#settings, this.#fields] = [settings, fields];
    settings.onValue((name, value) => this.#pending.set(name, value));
    settings.addEventListener("view", () => this.#pending.size && trigger("submit"));
    // A slider's range is only the useful one, but Gradio forces its box into that range when it loses the focus.
    const keepTyped = (/** @type {Event} */ event) =>
      /** @type {Element} */ (event.target).matches("[id^=setting-] [type=number]") && event.stopPropagation();
    byId("sampler-tab").addEventListener("blur", keepTyped, { capture: true });
    restoreEmptied(byId("sampler-tab"), (box, value) => {
      const name = box.closest("[id^=setting-]")?.id.replace("setting-", "");
      if (!name) return;
      settings.change(name, value);
      this.#pending.set(name, value);
      trigger("submit");
    });
    return settings;
  }

  /** Returns a Gradio update for each control. A slider's range grows to include its value. */
  updates() {
    const updates = Object.entries(this.#fields).map(([name, { slider }]) => {
      const value = this.#pending.get(name);
      if (value === undefined) return { __type__: "update" };
      this.#echoes.set(name, [...(this.#echoes.get(name) ?? []), value]);
      const range = slider && {
        minimum: Math.min(slider[0], Number(value)),
        maximum: Math.max(slider[1], Number(value)),
      };
      return { __type__: "update", value, ...range };
    });
    this.#pending.clear();
    byId("sampler-tab").classList.add("ready");
    return updates;
  }

  /** @param {string} name @param {Value | null} value */
  changed(name, value) {
    const echoes = this.#echoes.get(name);
    if (!echoes || value === null) return;
    // The matched value stays in the list, because Gradio may report it twice or not at all.
    if (echoes.includes(value)) this.#echoes.set(name, echoes.slice(echoes.lastIndexOf(value)));
    else {
      this.#echoes.set(name, []);
      this.#settings?.change(name, value);
    }
  }
}
