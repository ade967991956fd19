// Asks for the key when the server no longer takes the one that the page signed in with, and signs out.

import { element } from "../core/dom.js";
import { address, RequestError } from "../core/server.js";
import { coalesce } from "../core/timing.js";
import { button } from "./buttons.js";
import { askText } from "./dialogs.js";
import { quietly } from "./notices.js";

/**
 * Builds the banner that shows while the server is unreachable or wants its key. Signing in needs no reload.
 * @param {import("../core/server.js").Server} server
 */
export function offlineBanner(server) {
  /** @type {HTMLDialogElement | undefined} */
  let question;
  let needsKey = false;
  const send = async (/** @type {string} */ key) => {
    const body = new URLSearchParams({ key });
    const response = await fetch(address("../"), { method: "POST", body, redirect: "manual" }).catch(() => null);
    if (response?.status === 401) throw new RequestError("That is not the key.", 401);
    await server.ask("access/status"); // An answer brings the page back online.
  };
  const askForKey = () => {
    const label = "Key (shown where Tiller was started)";
    question = askText({ title: "Sign in again", label, value: "", yes: "Sign in", type: "password" }, send);
  };
  const [words, signIn] = [element("span"), button("Enter the key", askForKey)];
  const node = element("p", { id: "offline", role: "alert" }, words, signIn);
  const draw = () => {
    const text = needsKey
      ? "Tiller needs its key. What you type is kept, and saved when you have signed in."
      : "Offline: Tiller cannot be reached. What you type is kept, and saved when it is back.";
    if (words.textContent !== text) words.textContent = text; // A screen reader would repeat the alert.
    [node.hidden, signIn.hidden] = [server.isOnline, !needsKey];
  };
  // An event stream does not tell why it failed, so a request has to find out.
  const findCause = coalesce(async () => {
    const response = await fetch(address("access/status"), { method: "POST" }).catch(() => null);
    if (response?.status !== 401 || needsKey || server.isOnline) return;
    needsKey = true;
    draw();
    askForKey();
  });
  server.on("online", () => {
    needsKey = false;
    question?.close();
  });
  server.on("offline", findCause);
  server.on("online offline", draw);
  draw();
  return node;
}

/**
 * Builds a button that signs all of this browser's tabs out. It shows only if the page has signed in with a key.
 * @param {import("../core/session.js").Session} session
 */
export function signOutButton(session) {
  const otherTabs = new BroadcastChannel(import.meta.url);
  otherTabs.onmessage = () => location.reload();
  const signOut = async () => {
    await session.save().catch(() => {}); // The journal keeps what could not be saved.
    await session.server.ask("access/sign_out");
    otherTabs.postMessage("signed out");
    location.reload();
  };
  const node = button("Sign out", signOut, { class: "plain", hidden: true });
  const refresh = async () => {
    node.hidden = !(await session.server.ask("access/status")).can_sign_out;
  };
  session.server.on("online", () => quietly(refresh));
  quietly(refresh);
  return node;
}
