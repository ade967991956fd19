// The journal keeps typed text in browser storage until the server has it. If a tab closes, another one sends it.

import { RequestError } from "./server.js";
import { randomId } from "./timing.js";

const PREFIX = `tiller ${new URL("../../../", import.meta.url).pathname} `;
const UNSAVED = `${PREFIX}unsaved `;
const VERSION = 3; // This is the format of a stored record. Older ones only lack fields, and are read the same way.
export const ABANDONED_AFTER = 3000;

/**
 * Returns null if `action` throws, so that full or blocked storage never interrupts typing.
 * @template T @param {() => T} action
 */
function orNull(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

/**
 * Reads a remembered value: this tab's if it has one, otherwise the last that any tab stored.
 * @param {string} name @returns {any}
 */
export const recall = (name) =>
  JSON.parse(orNull(() => sessionStorage.getItem(PREFIX + name) ?? localStorage.getItem(PREFIX + name)) ?? "null");

/** @param {string} name @param {unknown} value */
export function remember(name, value, isForNewTabs = true) {
  orNull(() => sessionStorage.setItem(PREFIX + name, JSON.stringify(value)));
  if (isForNewTabs) orNull(() => localStorage.setItem(PREFIX + name, JSON.stringify(value)));
}

/** @typedef {{message: string, status: number}} Failure */
/** @typedef {{key: string, entry: any, problem?: Failure}} JournalRecord */
/** @typedef {JournalRecord & {isOnlyInTab: boolean, remove: () => void, fail: (error: unknown) => void}} Pending */
/** @typedef {{write: (entry: unknown) => void, fail: (error: unknown) => void}} Slot */

/** @param {unknown} error @returns {Failure} */
const failure = (error) => ({
  message: error instanceof Error ? error.message : String(error),
  status: error instanceof RequestError ? error.status : 500,
});

/**
 * Holds a record of each unsaved text until the server has stored the text or the user discards it.
 * The "problems" event fires when a record fails to save, or when a failed record is removed.
 */
export class Journal extends EventTarget {
  tab = randomId();
  /** @type {Map<string, Pending>} This tab's records are indexed by their storage keys. */
  #own = new Map();
  #isClosed = false;

  constructor() {
    super();
    for (const change of ["pagehide", "pageshow"]) {
      addEventListener(change, () => {
        this.#isClosed = change === "pagehide";
        this.heartbeat();
      });
    }
    addEventListener("beforeunload", (event) => {
      if (this.pending().some(({ isOnlyInTab }) => isOnlyInTab)) event.preventDefault();
    });
  }

  /**
   * Creates the journal's slot for one text. Write null to the slot once the server has all of the text.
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

  /** Updates the timestamps of this tab's records, from which other tabs tell whether it is still open. */
  heartbeat() {
    for (const [name, record] of this.#own) record.isOnlyInTab = !store(name, record, this.#time);
  }

  get #time() {
    return this.#isClosed ? 0 : Date.now();
  }

  /** Returns this tab's records and those that other tabs abandoned. */
  pending() {
    return [...this.#own.values(), ...this.abandoned()];
  }

  /** Returns other tabs' records that have not been updated recently. @returns {(Pending & {isClosed: boolean})[]} */
  abandoned() {
    const stored = () => ({ ...orNull(() => ({ ...localStorage })), ...orNull(() => ({ ...sessionStorage })) });
    return Object.entries(stored()).flatMap(([name, json]) => {
      const record = name.startsWith(UNSAVED) && !this.#own.has(name) && orNull(() => JSON.parse(json));
      if (!record?.entry || record.version > VERSION || Date.now() - record.time <= ABANDONED_AFTER) return [];
      // The record's tab may still be open, and may have written newer text since.
      const ifUnchanged = (/** @type {() => unknown} */ change) => {
        if (stored()[name] === json) change();
        this.announce();
      };
      return {
        ...record,
        isClosed: record.time === 0,
        isOnlyInTab: orNull(() => sessionStorage.getItem(name)) !== null,
        remove: () => ifUnchanged(() => erase(name)),
        fail: (/** @type {unknown} */ error) =>
          ifUnchanged(() => store(name, { ...record, problem: failure(error) }, record.time)),
      };
    });
  }

  announce() {
    this.dispatchEvent(new Event("problems"));
  }
}

/**
 * Writes a record to localStorage or, if that is full, to sessionStorage, which at least survives a reload.
 * @param {string} name @param {JournalRecord} record @param {number} time
 * @returns {boolean} The result is true if the record will survive the closing of the tab.
 */
function store(name, { key, entry, problem }, time) {
  const json = JSON.stringify({ version: VERSION, key, entry, problem, time });
  const isPersistent = orNull(() => localStorage.setItem(name, json)) !== null;
  orNull(() => (isPersistent ? sessionStorage.removeItem(name) : sessionStorage.setItem(name, json)));
  return isPersistent;
}

/** @param {string} name */
function erase(name) {
  orNull(() => localStorage.removeItem(name));
  orNull(() => sessionStorage.removeItem(name));
}
