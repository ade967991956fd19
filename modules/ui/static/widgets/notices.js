// Notices are the brief messages with which the page reports an error or offers an undo.

import { all, byId, element } from "../core/dom.js";
import { isOffline } from "../core/server.js";

const MOST_OFFERS = 3; // Older offers to undo leave, because the Bin has what they would bring back.

/** @param {string} key */
export function withdraw(key) {
  for (const notice of all(byId("notices"), "[data-key]")) if (notice.dataset.key === key) notice.remove();
}

/**
 * @param {string} text @param {[label: string, action: () => unknown]} [offer]
 * @param {string} key The notice replaces an earlier one with the same key.
 */
export function notify(text, offer, key = text) {
  const tray = byId("notices");
  withdraw(key);
  const choice = (/** @type {string} */ label, /** @type {() => unknown} */ action, properties = {}) => {
    const onclick = () => {
      notice.remove();
      attempt(action);
    };
    return element("button", { type: "button", onclick, ...properties }, label);
  };
  const choices = [offer && choice(...offer), choice("×", () => {}, { "aria-label": "Dismiss" })];
  const notice = element(
    "div",
    { role: "alert", "data-key": key, "data-offer": Boolean(offer) },
    element("span", {}, text),
    choices,
  );
  // A modal dialog blocks the rest of the page, so the notices must move into it.
  (all(document.body, "#tiller dialog[open]").at(-1) ?? byId("masthead")).append(tray);
  tray.append(notice);
  for (const older of all(tray, "[data-offer]").slice(0, -MOST_OFFERS)) older.remove();
  setTimeout(() => notice.remove(), offer ? 15_000 : 5000 + 50 * text.length);
}

/** Removes all notices, for when the deletions that they offer to undo have become permanent. */
export const clearNotices = () => byId("notices").replaceChildren();

/** Runs an action that the user started, and shows a failed request as a notice. @template T @param {() => T} action */
export async function attempt(action) {
  try {
    return await action();
  } catch (error) {
    if (!(error instanceof Error) || !("status" in error)) throw error;
    notify(error.message);
  }
}

/**
 * Works like `attempt` but ignores being offline, for background work that reruns on reconnection.
 * @param {() => unknown} action
 */
export function quietly(action) {
  return attempt(async () => {
    try {
      await action();
    } catch (error) {
      if (!isOffline(error)) throw error;
    }
  });
}
