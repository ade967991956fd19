// The notebook's sheet: a plain textarea, over a copy of its text that holds the colours.
// While the model writes, only the copy shows, because adding to a long textarea lays all of it out again.

import { $, element, tint } from "./page.js";

export const sheet = () => $("#sheet");
const backdrop = () => $("#backdrop");

export function setText(text, cursor) {
  const box = sheet();
  const top = $("#editor").classList.contains("writing") ? backdrop().scrollTop : box.scrollTop;
  $("#editor").classList.remove("writing");
  box.readOnly = false;
  if (text !== null && text !== box.value) {
    box.value = text;
    box.setSelectionRange(cursor, cursor);
  }
  box.scrollTop = top;
}

export function colour(marks) {
  const text = sheet().value;
  const parts = document.createDocumentFragment();
  let at = 0;
  for (const [start, end, , , probability] of marks) {
    parts.append(text.slice(at, start), element("span", { style: tint(probability) }, text.slice(start, (at = end))));
  }
  if (marks.length) parts.append(`${text.slice(at)}\n`);
  backdrop().replaceChildren(parts);
  followScroll();
}

export function followScroll() {
  if (!$("#editor").classList.contains("writing")) backdrop().scrollTop = sheet().scrollTop;
}

// Returns a function that adds text between `before` and `after`.
export function growing(before, after) {
  const box = backdrop();
  const lineStart = Math.max(before.lastIndexOf("\n") + 1, before.lastIndexOf(" ", before.length - 2000) + 1 || 0);
  const lineEnd = Math.min(after.includes("\n") ? after.indexOf("\n") : after.length, 2000);
  const fresh = element("mark");
  const line = element("div", {}, before.slice(lineStart), fresh, after.slice(0, lineEnd), "\n");
  box.replaceChildren(element("div", {}, before.slice(0, lineStart)), line, element("div", {}, after.slice(lineEnd).replace(/^\n/, "")));
  sheet().readOnly = true;
  $("#editor").classList.add("writing");
  const overhang = () => fresh.getBoundingClientRect().bottom + 40 - box.getBoundingClientRect().bottom;
  box.scrollTop += Math.max(overhang(), 0);
  return (text) => {
    const wasInView = overhang() < 60;
    fresh.append(text);
    if (wasInView) box.scrollTop += Math.max(overhang(), 0);
  };
}
