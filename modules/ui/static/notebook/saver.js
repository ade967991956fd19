// Saves the open notebook and those that were open earlier, and keeps their unsaved edits in the journal.

import { element } from "../core/dom.js";
import { isRefusal, isStale } from "../core/server.js";
import { throttle } from "../core/timing.js";
import { notify, quietly } from "../widgets/notices.js";
import { NotebookSync } from "./sync.js";

export class Saver {
  status = element("span", { id: "saved" });
  /** @type {Set<NotebookSync>} Notebooks that were open earlier stay here until their edits are saved. */
  #closed = new Set();
  /** @type {WeakMap<NotebookSync, import("../core/journal.js").Slot>} */
  #slots = new WeakMap();
  #isRecovering = false;
  #saveSoon = throttle(() => this.save().catch(() => {}), 400); // The journal records errors.

  /** @param {import("./tab.js").NotebookTab} tab */
  constructor(tab) {
    this.tab = tab;
    this.current = this.#newSync(0);
    tab.session.savers.add(() => this.save());
  }

  /** @param {import("../core/splices.js").Splice[]} splices */
  add(splices) {
    this.current.add(splices);
    this.#record(this.current);
    this.#saveSoon();
  }

  /** Returns whether the editor holds exactly this stored version. @param {number} id @param {number[]} version */
  shows(id, version) {
    return id === this.current.id && !this.current.unsaved && String(version) === String(this.current.version);
  }

  /** Clears the editor for notebook `id`. The previous text's unsaved edits are still sent. @param {number} id */
  switchTo(id) {
    this.current.listener = null;
    if (!this.current.isGone) this.#closed.add(this.current);
    this.current = this.#newSync(id);
    this.tab.editor.clear();
  }

  /** Sends the open notebook's edits and fetches its changes. @returns {Promise<void>} */
  async catchUp() {
    const sync = this.current;
    try {
      await this.#sync(sync);
    } catch (error) {
      if (!isStale(error)) throw error;
      if (sync === this.current && !this.#isRecovering) await this.#recover(sync);
    }
  }

  /** Saves every notebook's edits. One notebook's failure does not hold up the others. */
  async save() {
    const save = async (/** @type {NotebookSync} */ sync) => {
      if (sync.id && sync.unsaved) await (sync === this.current ? this.catchUp() : this.#sync(sync));
      this.#record(sync);
      if (sync !== this.current && !sync.unsaved) this.#closed.delete(sync);
    };
    const earlier = [...this.#closed].map((sync) => save(sync).catch(() => {})); // The journal records errors.
    await Promise.all([...earlier, save(this.current)]);
  }

  /** Goes on after the server has lost the open notebook, or its version. @param {NotebookSync} lost */
  async #recover(lost) {
    const [{ tab }, { server }, { text }] = [this, this.tab.session, this.tab.editor];
    this.switchTo(lost.id);
    const fresh = this.current;
    let next;
    this.#isRecovering = true;
    try {
      // After a backup is restored, the notebook may exist without the version that this tab had.
      return await this.#sync(fresh);
    } catch (error) {
      if (!isStale(error)) throw error;
      // A user who was typing gets an empty notebook, so that the next keys do not land in another text.
      next = await server.ask(lost.isGone ? "notebook/begin" : "notebook/latest");
    } finally {
      this.#isRecovering = false;
    }
    if (fresh === this.current) await tab.open(next);
    const keep = async () => {
      const { id } = await server.ask("notebook/import_file", {}, new File([text], "Recovered text.txt"));
      this.#slot(lost).write(null);
      await tab.open(id);
    };
    if (lost.isGone) notify("The notebook was erased elsewhere while you typed.", ["Keep as a new notebook", keep]);
  }

  /** @param {number} id */
  #newSync(id) {
    const { tab } = this;
    /** @type {import("./sync.js").Listener} */
    const listener = {
      editor: tab.editor,
      synced: (state) => {
        this.#record(this.current);
        tab.show(state);
      },
    };
    return new NotebookSync(tab.session.server, { id, version: [0, 0], edits: [] }, listener);
  }

  /** @param {NotebookSync} sync */
  async #sync(sync) {
    try {
      await sync.sync();
    } catch (error) {
      if (sync.unsaved && !sync.isGone) {
        // The server may no longer have the text around the edits either, so the user is offered all of it.
        const whole = isStale(error) && sync.listener && { text: this.tab.editor.text };
        this.#slot(sync).write({ ...sync.unsaved, ...whole });
        this.#slot(sync).fail(error);
        sync.isGone = isStale(error);
        if (sync.isGone) this.#closed.delete(sync);
        if (!isRefusal(error)) this.tab.session.retrySoon();
      }
      throw error;
    }
  }

  /** @param {NotebookSync} sync */
  #slot(sync) {
    const discard = () => {
      sync.edits = [];
      if (sync !== this.current) return;
      this.switchTo(sync.id);
      quietly(() => this.catchUp());
    };
    const slot = this.#slots.get(sync) ?? this.tab.session.journal.slot(`notebook/${sync.id}`, discard);
    this.#slots.set(sync, slot);
    return slot;
  }

  /** @param {NotebookSync} sync */
  #record(sync) {
    if (sync.id && !sync.isGone) this.#slot(sync).write(sync.unsaved);
    const words = this.current.unsaved ? "Saving…" : "Saved";
    if (this.status.textContent !== words) this.status.textContent = words;
  }
}
