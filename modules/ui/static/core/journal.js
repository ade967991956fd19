// What has been typed and not yet stored by the server. It outlives the tab, and the next tab hands it in.

import { Problem } from "./server.js";
import { randomId } from "./timing.js";

const PREFIX = `tiller ${new URL("../../../", import.meta.url).pathname} `;
const UNSAVED = `${PREFIX}unsaved `;
const VERSION = 2; // of a stored note; the first has no number, and is read alike
export const ABANDONED_AFTER = 3000;

/** A full or forbidden storage must not stop the typing. @template T @param {() => T} action */
function tried(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

/** This tab's own value first, else the last tab's. @param {string} name @returns {any} */
export const recall = (name) =>
  JSON.parse(tried(() => sessionStorage.getItem(PREFIX + name) ?? localStorage.getItem(PREFIX + name)) ?? "null");

/** @param {string} name @param {unknown} value */
export function remember(name, value, isForNewTabs = true) {
  tried(() => sessionStorage.setItem(PREFIX + name, JSON.stringify(value)));
  if (isForNewTabs) tried(() => localStorage.setItem(PREFIX + name, JSON.stringify(value)));
}

/** @typedef {{message: string, status: number}} Failure */
/** @typedef {{key: string, entry: any, problem?: Failure}} Note */
/** @typedef {Note & {isOnlyInTab: boolean, remove: () => void, fail: (error: unknown) => void}} Pending */
/** @typedef {{write: (entry: unknown) => void, fail: (error: unknown) => void}} Slot */

/** @param {unknown} error @returns {Failure} */
const failure = (error) => ({
  message: error instanceof Error ? error.message : String(error),
  status: error instanceof Problem ? error.status : 500,
});

/**
 * A note leaves it only when the server has the text, or when the user discards it.
 * Sends "problems" when a note has failed, or when one that had failed has gone.
 */
export class Journal extends EventTarget {
  tab = randomId();
  /** @type {Map<string, Pending>} by their names in the storage */
  #own = new Map();
  #isClosed = false;

  constructor() {
    super();
    for (const change of ["pagehide", "pageshow"]) {
      addEventListener(change, () => {
        this.#isClosed = change === "pagehide";
        this.stamp();
      });
    }
    addEventListener("beforeunload", (event) => {
      if (this.pending().some(({ isOnlyInTab }) => isOnlyInTab)) event.preventDefault();
    });
  }

  /**
   * The place for one text. Write null to it once the server has it all.
   * @param {string} key @param {() => void} onDiscard
   * @returns {Slot}
   */
  slot(key, onDiscard) {
    const name = `${UNSAVED}${this.tab} ${randomId()}`;
    const remove = () => {
      write(null);
      onDiscard();
    };
    const write = (/** @type {unknown} */ entry, problem = this.#own.get(name)?.problem) => {
      if (entry) {
        const isOnlyInTab = !store(name, { key, entry, problem }, this.#time);
        this.#own.set(name, { key, entry, problem, isOnlyInTab, remove, fail });
      } else if (this.#own.delete(name)) erase(name);
      if (problem) this.announce();
    };
    const fail = (/** @type {unknown} */ error) => {
      if (this.#own.has(name)) write(this.#own.get(name)?.entry, failure(error));
    };
    return { write, fail };
  }

  /** Tells other tabs whether this one still looks after its notes. */
  stamp() {
    for (const [name, note] of this.#own) note.isOnlyInTab = !store(name, note, this.#time);
  }

  get #time() {
    return this.#isClosed ? 0 : Date.now();
  }

  /** This tab's notes, and the abandoned ones. */
  pending() {
    return [...this.#own.values(), ...this.abandoned()];
  }

  /** Other tabs' notes that have lain for a while. @returns {(Pending & {isClosed: boolean})[]} */
  abandoned() {
    const stored = () => ({ ...tried(() => ({ ...localStorage })), ...tried(() => ({ ...sessionStorage })) });
    return Object.entries(stored()).flatMap(([name, json]) => {
      const note = name.startsWith(UNSAVED) && !this.#own.has(name) && tried(() => JSON.parse(json));
      if (!note?.entry || note.version > VERSION || Date.now() - note.time <= ABANDONED_AFTER) return [];
      // Its own tab may be alive after all, and have written newer text meanwhile.
      const ifUnchanged = (/** @type {() => unknown} */ change) => {
        if (stored()[name] === json) change();
        this.announce();
      };
      return {
        ...note,
        isClosed: note.time === 0,
        isOnlyInTab: tried(() => sessionStorage.getItem(name)) !== null,
        remove: () => ifUnchanged(() => erase(name)),
        fail: (/** @type {unknown} */ error) =>
          ifUnchanged(() => store(name, { ...note, problem: failure(error) }, note.time)),
      };
    });
  }

  announce() {
    this.dispatchEvent(new Event("problems"));
  }
}

/**
 * If the storage that outlives the tab is full, the tab's own at least outlives a reload.
 * @param {string} name @param {Note} note @param {number} time
 * @returns {boolean} whether it outlives the tab
 */
function store(name, { key, entry, problem }, time) {
  const json = JSON.stringify({ version: VERSION, key, entry, problem, time });
  const isLasting = tried(() => localStorage.setItem(name, json)) !== null;
  tried(() => (isLasting ? sessionStorage.removeItem(name) : sessionStorage.setItem(name, json)));
  return isLasting;
}

/** @param {string} name */
function erase(name) {
  tried(() => localStorage.removeItem(name));
  tried(() => sessionStorage.removeItem(name));
}
