// Modal dialogs, including a confirmation and a prompt for text.

import { box, byId, element, labelled } from "../core/dom.js";
import { button, iconButton } from "./buttons.js";
import { attempt } from "./notices.js";

/** @typedef {import("../core/dom.js").Child} Child */

/** @param {string} title @param {...(Child | Child[])} content */
export function dialog(title, ...content) {
  const head = box(
    "bar",
    element("h2", {}, title),
    iconButton("close", "Close", () => node.close()),
  );
  const node = element("dialog", { "aria-label": title }, head, ...content);
  node.addEventListener("close", () => {
    if (node.contains(byId("notices"))) byId("masthead").append(byId("notices"));
    node.remove();
  });
  byId("masthead").append(node);
  node.showModal();
  return node;
}

/** @param {string} question @param {string} yes @returns {Promise<boolean>} */
export function confirmed(question, yes, detail = "") {
  const no = button("Cancel", () => node.close());
  const node = dialog(
    question,
    detail && element("p", {}, detail),
    box(
      "actions",
      no,
      button(yes, () => node.close("yes"), { class: "primary" }),
    ),
  );
  no.focus();
  return new Promise((resolve) => node.addEventListener("close", () => resolve(node.returnValue === "yes")));
}

/**
 * Prompts for a line of text. The dialog stays open, with the text, until `store` succeeds.
 * @param {{title: string, label: string, value: string, yes: string, more?: Child, type?: string}} texts
 * @param {(text: string) => Promise<unknown>} store It returns false to keep the dialog open.
 */
export function askText({ title, label, value, yes, more, type }, store) {
  const input = element("input", { type, value, required: true, autocomplete: "off" });
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    attempt(async () => (await store(input.value)) === false || node.close());
  };
  const node = dialog(
    title,
    element(
      "form",
      { onsubmit },
      labelled(label, input),
      more,
      box("actions", element("button", { class: "primary" }, yes)),
    ),
  );
  input.focus();
  input.select();
  return node;
}
