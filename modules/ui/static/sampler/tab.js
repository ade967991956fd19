// The Sampler tab: a list of topics, one topic's controls, and the chart.

import { box, byId, element, fill, KeyedList } from "../core/dom.js";
import { recall, remember } from "../core/journal.js";
import { button, iconButton } from "../widgets/buttons.js";
import { chart } from "../widgets/chart.js";
import { presetBar } from "../widgets/presets.js";
import { extensionList } from "./extensions.js";
import { comparison, dependencyGraph } from "./studies.js";

/** @typedef {import("../core/settings.js").Settings} Settings */

/** @param {Settings} settings */
function stageOrder(settings) {
  const entries = new KeyedList(element("ol", { id: "order", "aria-label": "Order of the stages" }));
  /** @returns {[string, boolean][]} */
  const order = () => settings.view.order;
  const move = async (/** @type {string} */ name, /** @type {(from: number) => number} */ where) => {
    const names = order().map(([each]) => each);
    const to = where(names.indexOf(name));
    if (to < 0 || to >= names.length || !names.includes(name)) return;
    const value = names
      .filter((each) => each !== name)
      .toSpliced(to, 0, name)
      .join(", ");
    await settings.ask("change", { name: "sampler_priority", value });
  };
  const entry = (/** @type {string} */ name, /** @type {boolean} */ isRunning, /** @type {number} */ place) => {
    const up = iconButton("up", `Move ${name} up`, () => move(name, (from) => from - 1));
    const down = iconButton("down", `Move ${name} down`, () => move(name, (from) => from + 1));
    const node = element(
      "li",
      { draggable: "true", class: isRunning ? "running" : "faint" },
      element("span", {}, name),
      up,
      down,
    );
    node.addEventListener("dragstart", (event) => event.dataTransfer?.setData("application/x-stage", name));
    node.addEventListener(
      "dragover",
      (event) => event.dataTransfer?.types.includes("application/x-stage") && event.preventDefault(),
    );
    node.addEventListener("drop", (event) => {
      event.preventDefault();
      move(event.dataTransfer?.getData("application/x-stage") ?? "", () => place);
    });
    return node;
  };
  settings.addEventListener("view", () =>
    entries.draw(order().map(([name, runs], n) => [name, [runs, n], () => entry(name, runs, n)])),
  );
  return entries.parent;
}

export class SamplerTab {
  #topic = recall("topic") ?? "Common";
  #search = element("input", { type: "search", "aria-label": "Find a setting", placeholder: "Find a setting" });
  #title = element("h2");
  #style = element("style");

  /**
   * @param {HTMLElement} root
   * @param {import("../core/session.js").Session} session
   * @param {{groups: Record<string, string[]>, panels: string[], fields: import("../core/settings.js").Fields, most_tokens: number}} options
   * @param {Settings} settings
   */
  constructor(root, session, options, settings) {
    this.options = options;
    /** @type {Record<string, HTMLElement>} */
    this.own = {
      Order: stageOrder(settings),
      Extensions: extensionList(session),
      "Blind comparison": comparison(session, settings),
      "Dependency graph": dependencyGraph(session, options.most_tokens),
    };
    const showTopic = (/** @type {string} */ topic) => {
      [this.#topic, this.#search.value] = [topic, ""];
      remember("topic", topic, false);
      this.#draw();
    };
    const topics = new Set([...Object.keys(options.groups), ...Object.keys(this.own), ...options.panels]);
    if (!topics.has(this.#topic)) this.#topic = "Common";
    this.tabButtons = [...topics].map((topic) => button(topic, () => showTopic(topic), { class: "plain" }));
    this.#search.addEventListener("input", () => this.#draw());
    const list = element(
      "ul",
      {},
      this.tabButtons.map((each) => element("li", {}, each)),
    );
    fill(root, element("nav", { class: "list", "aria-label": "Topics" }, this.#search, list), this.#style);
    const presets = presetBar(session, settings, () => `Only for “${session.document.title}”`);
    fill(byId("sampler-head"), box("stack", presets, this.#title, Object.values(this.own)));
    fill(
      byId("sampler-chart"),
      chart(session, "Pick a token in Chat or Notebook. The chart then follows the settings as you move them."),
    );
    const follow = () => settings.show(session.document.id);
    session.addEventListener("document", follow);
    settings.addEventListener("view", () => {
      for (const name of Object.keys(options.fields)) {
        const [control, note] = [byId(`setting-${name}`), settings.notes[name]];
        if (note) control?.setAttribute("data-note", note);
        else control?.removeAttribute("data-note");
      }
    });
    follow();
    this.#draw();
  }

  /** Shows one topic. Other controls are hidden, not removed, so that extensions can still set them. */
  #draw() {
    const [{ groups, panels, fields }, words] = [this.options, this.#search.value.trim().toLowerCase()];
    const topic = words ? "" : this.#topic;
    const found = Object.keys(fields).filter((name) =>
      `${name} ${name.replaceAll("_", " ")} ${fields[name].help}`.toLowerCase().includes(words),
    );
    const shown = words ? found : (groups[topic] ?? []);
    const hidden = [
      ...Object.keys(fields)
        .filter((name) => !shown.includes(name))
        .map((name) => `setting-${name}`),
      ...panels.flatMap((name, n) => (name === topic ? [] : `panel-${n}`)),
    ];
    this.#style.textContent = `${hidden.map((id) => `#${CSS.escape(id)}`).join(",")} { display: none !important }`;
    for (const [name, node] of Object.entries(this.own)) node.hidden = name !== topic;
    for (const tabButton of this.tabButtons) tabButton.ariaCurrent = tabButton.textContent === topic ? "true" : null;
    fill(this.#title, topic || `${found.length} found`);
  }
}
