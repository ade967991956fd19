// The one way in which the page reports an error or offers an undo.

import { all, byId, element } from "../core/dom.js";
import { isOffline } from "../core/server.js";

/** @param {string} text @param {[label: string, action: () => unknown]} [offer] */
export function notify(text, offer) {
  const tray = byId("notices");
  for (const other of [...tray.children]) if (other.firstChild?.textContent === text) other.remove();
  const choice = (/** @type {string} */ label, /** @type {() => unknown} */ action, properties = {}) => {
    const onclick = () => {
      notice.remove();
      attempt(action);
    };
    return element("button", { type: "button", onclick, ...properties }, label);
  };
  const choices = [offer && choice(...offer), choice("×", () => {}, { "aria-label": "Dismiss" })];
  const notice = element("div", { role: "alert" }, element("span", {}, text), choices);
  // Outside an open dialog it could be neither read nor pressed.
  (all(document.body, "#tiller dialog[open]").at(-1) ?? byId("masthead")).append(tray);
  tray.append(notice);
  setTimeout(() => notice.remove(), offer ? 15_000 : 5000 + 50 * text.length);
}

/** For when what they offer to undo has gone for good. */
export const clearNotices = () => byId("notices").replaceChildren();

/** For what the user asked for. @template T @param {() => T} action */
export async function attempt(action) {
  try {
    return await action();
  } catch (error) {
    if (!(error instanceof Error) || !("status" in error)) throw error;
    notify(error.message);
  }
}

/** For what the page does by itself, and does again when the server is back. @param {() => unknown} action */
export function quietly(action) {
  return attempt(async () => {
    try {
      await action();
    } catch (error) {
      if (!isOffline(error)) throw error;
    }
  });
}
