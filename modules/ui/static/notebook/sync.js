// Keeps one notebook's text in sync with the server. The server accepts edits only to its latest version, so
// unsaved edits are rebased onto the server's changes and sent again.

import { ABANDONED_AFTER } from "../core/journal.js";
import { transform } from "../core/splices.js";
import { coalesce, randomId } from "../core/timing.js";

/** @typedef {import("../core/splices.js").Splice} Splice */
/** @typedef {Splice & {id: string}} Edit */
/** @typedef {[node: number, length: number]} Version */
/** @typedef {{id: number, version: Version, edits: Edit[]}} Unsaved */
/** @typedef {{apply: (splice: Splice) => void, length: () => number, changed: (state?: any) => void}} Editor */

export class NotebookSync {
  /** @type {Edit | null} Further typing can still be merged into this edit. */
  #openEdit = null;
  #openedAt = 0;
  #isSyncing = false;
  /** This is true if the notebook or version no longer exists. The edits stay in the journal for the user to copy. */
  isGone = false;

  /**
   * @param {import("../core/server.js").Server} server
   * @param {Unsaved} unsaved
   * @param {Editor | null} editor It displays the text, if the notebook is open.
   */
  constructor(server, { id, version, edits }, editor) {
    this.server = server;
    this.id = id;
    /** @type {Version} */
    this.version = version;
    this.edits = edits;
    this.editor = editor;
    this.sync = coalesce(() => this.#sync());
  }

  /**
   * Sends the unsaved edits that another tab left in the journal.
   * @param {import("../core/server.js").Server} server @param {Unsaved} unsaved
   */
  static resend(server, unsaved) {
    return new NotebookSync(server, unsaved, null).sync();
  }

  /** @returns {Unsaved | null} */
  get unsaved() {
    return this.edits.length ? { id: this.id, version: this.version, edits: this.edits } : null;
  }

  /**
   * Adds an edit. A run of typing or of deleting merges into one edit, which is one undo step.
   * @param {Splice} splice
   */
  add(splice) {
    // Another tab may resend an older edit from the journal, so only a recent edit may still change.
    const last = Date.now() - this.#openedAt < ABANDONED_AFTER / 2 ? this.#openEdit : null;
    if (last?.text && !splice.removed && splice.start === last.start + last.text.length) last.text += splice.text;
    else if (last && !last.text && !splice.text && [splice.start, splice.start + splice.removed].includes(last.start)) {
      [last.start, last.removed] = [splice.start, last.removed + splice.removed];
    } else {
      [this.#openEdit, this.#openedAt] = [{ ...splice, id: randomId() }, Date.now()];
      this.edits.push(this.#openEdit);
    }
  }

  /**
   * Applies text that the model streamed. Returns false if this copy is not at version `from`, or is saving.
   * @param {Version} from @param {Splice} splice
   */
  grow(from, splice) {
    if (this.edits.length || this.#isSyncing || String(from) !== String(this.version)) return false;
    this.version = [from[0], from[1] + [...splice.text].length];
    this.editor?.apply(splice);
    return true;
  }

  async #sync() {
    for (let isDone = false; !isDone; ) {
      const sent = this.edits.length;
      [this.#openEdit, this.#isSyncing] = [null, true];
      const request = this.server.ask("notebook/sync", { id: this.id, version: this.version, edits: this.edits });
      const state = await request.finally(() => {
        this.#isSyncing = false;
      });
      this.edits.splice(0, state.stored);
      for (const change of state.changes) this.#applyRemote(change);
      this.version = state.version;
      isDone = state.stored === sent;
      // Two tabs may have rebased the same edit differently. If the lengths disagree, the whole text is fetched again.
      if (this.editor && !this.edits.length && this.editor.length() !== state.length) {
        this.editor.apply({ start: 0, removed: this.editor.length(), text: "" });
        [this.version, isDone] = [[0, 0], false];
      }
      this.editor?.changed(state);
    }
  }

  /** @param {Splice} change */
  #applyRemote(change) {
    // A textarea cannot hold a carriage return, so a zero-width space keeps positions equal to the server's.
    let theirs = { ...change, text: change.text.replaceAll("\r", "\u200b") };
    this.#openEdit = null;
    this.edits = this.edits.map((edit) => {
      const [mine, rest] = transform(edit, theirs);
      theirs = rest;
      return mine;
    });
    this.editor?.apply(theirs);
  }
}
