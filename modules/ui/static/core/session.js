// What the parts of one browser tab share. It holds the selection; all else is the server's.

import { NotebookSync } from "../notebook/sync.js";
import { attempt, notify, quietly } from "../widgets/notices.js";
import { all } from "./dom.js";
import { ABANDONED_AFTER, Journal, recall, remember } from "./journal.js";
import { isOffline, isRefusal } from "./server.js";
import { latestOnly, soon } from "./timing.js";
import { handIn } from "./typed.js";

/** @typedef {{kind: "chat" | "notebook", id: number, target: number, index: number}} TokenPlace */

const RETRY_AFTER = 2000; // less than it takes a note to count as abandoned

export class Session extends EventTarget {
  journal = new Journal();
  /** The chat or notebook that was looked at last, which the Sampler tab is about. */
  /** @type {{id: number, title: string}} */
  document = recall("document") ?? { id: 0, title: "" };
  /** @type {TokenPlace | null} */
  token = null;
  /** @type {any} the model's status */
  model = null;
  /** @type {Set<() => Promise<unknown>>} each sends what its part has not sent yet */
  savers = new Set();
  /** Whatever fails to save calls this, so the tries go on for as long as anything fails. */
  retrySoon = soon(() => {
    this.journal.stamp();
    for (const save of [...this.savers, this.recover]) save().catch(() => {}); // the journal has the reason
  }, RETRY_AFTER);

  /** @param {import("./server.js").Server} server */
  constructor(server) {
    super();
    this.server = server;
    const readModel = latestOnly(async () => this.select("model", await server.ask("model/status")));
    server.on("online model download", () => quietly(readModel));
    quietly(readModel);
    server.on("extensions", () => this.save().finally(() => location.reload())); // their controls are Gradio's
    this.recover = latestOnly(() => this.#recover());
    server.on("online", () => quietly(() => this.save().then(this.recover)));
    setTimeout(() => quietly(this.recover), ABANDONED_AFTER + 500); // a tab that crashed did not mark its entries
    document.addEventListener("visibilitychange", () => document.hidden && quietly(() => this.save()));
  }

  /** @template {"document" | "token" | "model"} Name @param {Name} name @param {this[Name]} value */
  select(name, value) {
    this[name] = value;
    if (name === "document") remember(name, { id: this.document.id, title: this.document.title }, false);
    this.dispatchEvent(new Event(name));
  }

  save() {
    return Promise.all([...this.savers].map((save) => save()));
  }

  /** @param {string} name */
  openTab(name) {
    const tabs = all(document.body, "#tiller [role=tab], #tiller .overflow-dropdown button");
    tabs.find((tab) => tab.textContent?.trim() === name)?.click();
  }

  /** Uploads each; one that fails does not stop the others. @param {string} path @param {File[]} files */
  async upload(path, files, fields = {}) {
    const results = [];
    for (const file of files) results.push(await attempt(() => this.server.ask(path, fields, file)));
    for (const warning of results.flatMap((result) => result?.warnings ?? [])) notify(warning);
    return results.filter((result) => result !== undefined);
  }

  async #recover() {
    for (const { key, entry, problem, remove, fail } of this.journal.abandoned()) {
      // What has gone may come back as something else with the same number, as after restoring a backup.
      if (problem?.status === 409) continue;
      try {
        await (entry.edits ? NotebookSync.handIn(this.server, entry) : handIn(this.server, key, entry));
        remove();
      } catch (error) {
        fail(error);
        if (!isRefusal(error)) this.retrySoon();
        if (isOffline(error)) break;
      }
    }
    this.journal.announce();
  }
}
