// What has been typed and not yet stored by the server. It outlives the tab, and the next tab hands it in.

import { randomId } from "./timing.js";

const PREFIX = `tiller ${new URL("../../../", import.meta.url).pathname} `;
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

export class Journal {
  tab = randomId();
  /** @type {Map<string, unknown>} */
  #own = new Map();

  constructor() {
    addEventListener("pagehide", () => {
      for (const [key, entry] of this.#own) this.#store(key, entry, 0);
    });
  }

  /** @param {string} key @param {unknown} entry null once the server has it all */
  write(key, entry) {
    if (entry) this.#own.set(key, entry);
    else if (!this.#own.delete(key)) return;
    this.#store(key, entry, Date.now());
  }

  /** @param {string} key @param {unknown} entry @param {number} time */
  #store(key, entry, time) {
    const name = `${PREFIX}unsaved ${this.tab} ${key}`;
    tried(() =>
      entry ? localStorage.setItem(name, JSON.stringify({ key, entry, time })) : localStorage.removeItem(name),
    );
  }

  /** Other tabs' entries that have lain for a while. @returns {{key: string, entry: any, done: () => void}[]} */
  abandoned() {
    const names = (tried(() => Object.keys(localStorage)) ?? []).filter((name) => name.startsWith(`${PREFIX}unsaved `));
    return names
      .filter((name) => !name.startsWith(`${PREFIX}unsaved ${this.tab} `))
      .map((name) => ({ ...JSON.parse(localStorage.getItem(name) ?? "{}"), done: () => localStorage.removeItem(name) }))
      .filter(({ time }) => Date.now() - time > ABANDONED_AFTER);
  }
}
