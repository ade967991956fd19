// Keeps one notebook's text in step with the server's. The server takes only edits to its latest version, so
// what it has not taken yet is moved over whatever happened there meanwhile.

import { ABANDONED_AFTER } from "../core/journal.js";
import { crossed } from "../core/splices.js";
import { latestOnly, randomId } from "../core/timing.js";

/** @typedef {import("../core/splices.js").Splice} Splice */
/** @typedef {Splice & {id: string}} Edit */
/** @typedef {[node: number, length: number]} Version */
/** @typedef {{id: number, version: Version, edits: Edit[]}} Unsaved */
/** @typedef {{apply: (splice: Splice) => void, length: () => number, changed: (state?: any) => void}} Holder */

export class NotebookSync {
  /** @type {Edit | null} the last, for as long as typing may still join it */
  #open = null;
  #openedAt = 0;
  #isAsking = false;
  /** Its notebook or its version has gone for good, so its edits stay in the journal for the user to copy. */
  isGone = false;

  /** @param {import("../core/server.js").Server} server @param {Unsaved} unsaved @param {Holder | null} holder of the text */
  constructor(server, { id, version, edits }, holder) {
    this.server = server;
    this.id = id;
    /** @type {Version} */
    this.version = version;
    this.edits = edits;
    this.holder = holder;
    this.sync = latestOnly(() => this.#sync());
  }

  /** For what another tab left behind. @param {import("../core/server.js").Server} server @param {Unsaved} unsaved */
  static handIn(server, unsaved) {
    return new NotebookSync(server, unsaved, null).sync();
  }

  /** @returns {Unsaved | null} */
  get unsaved() {
    return this.edits.length ? { id: this.id, version: this.version, edits: this.edits } : null;
  }

  /** Typing joins typing and deleting joins deleting, so that each can be undone. @param {Splice} splice */
  add(splice) {
    // Another tab may hand in an older one, so that must not change any more.
    const last = Date.now() - this.#openedAt < ABANDONED_AFTER / 2 ? this.#open : null;
    if (last?.text && !splice.removed && splice.start === last.start + last.text.length) last.text += splice.text;
    else if (last && !last.text && !splice.text && [splice.start, splice.start + splice.removed].includes(last.start)) {
      [last.start, last.removed] = [splice.start, last.removed + splice.removed];
    } else {
      [this.#open, this.#openedAt] = [{ ...splice, id: randomId() }, Date.now()];
      this.edits.push(this.#open);
    }
  }

  /** What the model added to a node. False if this has not seen what came before. @param {Version} from @param {Splice} splice */
  grow(from, splice) {
    if (this.edits.length || this.#isAsking || String(from) !== String(this.version)) return false;
    this.version = [from[0], from[1] + [...splice.text].length];
    this.holder?.apply(splice);
    return true;
  }

  async #sync() {
    for (let isDone = false; !isDone; ) {
      const sent = this.edits.length;
      [this.#open, this.#isAsking] = [null, true];
      const asking = this.server.ask("notebook/sync", { id: this.id, version: this.version, edits: this.edits });
      const state = await asking.finally(() => {
        this.#isAsking = false;
      });
      this.edits.splice(0, state.stored);
      for (const change of state.changes) this.#take(change);
      this.version = state.version;
      isDone = state.stored === sent;
      // Two tabs may have moved the same edit in different ways.
      if (this.holder && !this.edits.length && this.holder.length() !== state.length) {
        this.holder.apply({ start: 0, removed: this.holder.length(), text: "" });
        [this.version, isDone] = [[0, 0], false];
      }
      this.holder?.changed(state);
    }
  }

  /** @param {Splice} change */
  #take(change) {
    // A text box cannot hold a carriage return, and must count as the server does.
    let theirs = { ...change, text: change.text.replaceAll("\r", "\u200b") };
    this.#open = null;
    this.edits = this.edits.map((edit) => {
      const [mine, rest] = crossed(edit, theirs);
      theirs = rest;
      return mine;
    });
    this.holder?.apply(theirs);
  }
}
