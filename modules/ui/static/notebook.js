// The Notebook tab. The server holds a tree of changes; this shows the text at one of them.

import { DocumentList } from "./documents.js";
import * as editor from "./editor.js";
import { $, attempt, button, debounced, dialog, download, element, follow, latestOnly, mounted, notify, percent, post, visible } from "./page.js";
import * as sampler from "./sampler.js";

let view = { id: 0, marks: [] };
let count = 1;
let colours = false;
let isDirty = false;
let isChanging = false;

const list = new DocumentList("notebook", () => view, open);
const about = (more) => ({ id: view.id, revision: view.revision, node: view.current, colours, count, ...more });
// A textarea turns every carriage return into a newline, which would shift the server's offsets.
const asTyped = (text) => text?.replaceAll("\r", "␍") ?? null;

function show(next) {
  view = next;
  sessionStorage.setItem("notebook", view.id);
  $("#notebook-tab").classList.toggle("writing", view.writing !== null);
  $("#span-facts").textContent = view.seed ? [`Seed ${view.seed}`, ...Object.entries(view.settings).map((pair) => pair.join(" "))].join(" · ") : "";
  drawSiblings();
  drawTree();
  attempt(() => list.refresh());
  if (view.writing) return void attempt(watch);
  editor.setText(asTyped(view.text), view.span[1]);
  editor.colour(isDirty ? [] : view.marks);
}

async function open(id) {
  await flush();
  try {
    show(await post("notebook/view", { id, colours }));
  } catch (error) {
    if (!error.isStale) throw error;
    await open(0);
  }
}

async function watch() {
  const watched = view;
  const add = editor.growing(view.text.slice(0, view.span[0]), view.text.slice(view.span[1]));
  const cards = view.writing.map((id) => $(`#continuation-${id}`));
  cards.forEach((card) => card?.replaceChildren());
  try {
    await follow("notebook", view.id, () => view === watched, (texts) => {
      add(texts[Math.max(watched.writing.indexOf(watched.current), 0)]);
      cards.forEach((card, place) => card?.append(texts[place]));
    });
  } finally {
    if (view === watched) await open(view.id);
  }
}

const flush = latestOnly(async () => {
  if (!isDirty) return;
  isDirty = false;
  try {
    const saved = await post("notebook/save", about({ text: editor.sheet().value.replaceAll("␍", "\r") }));
    if (saved.was_stale && isDirty) return; // what was typed meanwhile must be kept too, by the next save
    if (saved.was_stale) notify("This notebook was changed in another tab. What you typed is kept as a branch in History.");
    show(saved);
    $("#saved").textContent = isDirty ? "…" : "Saved";
  } catch (error) {
    isDirty = true;
    $("#saved").textContent = "Not saved";
    throw error;
  }
});

async function change(name, more = {}) {
  if (isChanging) return;
  isChanging = true;
  try {
    await flush();
    editor.sheet().readOnly = true;
    const settings = name === "go" ? {} : await sampler.fields();
    show(await post(`notebook/change/${name}`, about({ settings, ...more })));
  } catch (error) {
    if (error.isStale) await open(view.id);
    throw error;
  } finally {
    isChanging = false;
    editor.sheet().readOnly = view.writing !== null;
  }
}

const go = (node) => change("go", { node });

function drawSiblings() {
  const card = ([id, text]) => button(text, () => go(id), { id: `continuation-${id}`, "aria-current": id === view.current && "true" });
  $("#continuations").replaceChildren(...(view.siblings.length > 1 ? view.siblings.slice(-8).map(card) : []));
}

function drawTree() {
  const known = new Set(view.tree.map(([id]) => id));
  const children = Map.groupBy(view.tree, ([, parent]) => (known.has(parent) ? parent : 0));
  const rows = [];
  const walk = (parent, depth) => {
    const branches = children.get(parent) ?? [];
    for (const [id, , isGenerated, text] of branches) {
      const inner = depth + (branches.length > 1);
      const properties = { "aria-current": id === view.current && "true", style: `margin-left: ${Math.min(inner, 8) * 10}px` };
      rows.push(element("li", {}, button(`${isGenerated ? "✦" : "✎"} ${text}`, () => go(id), properties)));
      walk(id, inner);
    }
  };
  walk(0, 0);
  $("#tree").replaceChildren(...rows);
  const current = $("#tree [aria-current]");
  if (current) $("#tree").scrollTop = current.offsetTop - 80;
}

export async function showAlternatives() {
  const { selectionStart: at, selectionEnd } = editor.sheet();
  const mark = !isDirty && at === selectionEnd && (view.marks.find(([start, end]) => start <= at && at < end));
  if (!mark) return;
  const [, , node, index] = mark;
  const position = await post("notebook/position", about({ node, index }));
  const answer = await post("sampler/what-if", position);
  const usable = answer.stages[0].top.filter(({ id, token }) => !answer.special.includes(id) && !token.startsWith("bytes:"));
  const choice = ({ id, token, probability }) => {
    const fork = () => (box.close(), change("fork", { node, index, token: id, logprob: Math.log(probability || 1e-40) }));
    return button([element("span", {}, visible(token)), element("span", { class: "faint" }, percent(probability))], fork, { "aria-current": id === position.written && "true" });
  };
  const why = button("Why this token?", () => (box.close(), sampler.inspect(position)));
  const box = dialog("Continue from another token", element("div", { class: "alternatives" }, usable.map(choice)), why);
}

export async function start() {
  const sheet = await mounted("#sheet");
  await Promise.all(["#notebook-list", "#tree", "#continuations"].map(mounted));
  const saveSoon = debounced(flush, 500);
  sheet.addEventListener("input", () => {
    isDirty = true;
    $("#saved").textContent = "…";
    editor.colour([]);
    saveSoon();
  });
  setInterval(() => flush().catch(() => {}), 3000); // for typing without a pause, and after a failed save
  sheet.addEventListener("scroll", editor.followScroll);
  sheet.addEventListener("click", () => attempt(showAlternatives));
  addEventListener("beforeunload", (event) => isDirty && (flush(), event.preventDefault()));
  await open(Number(sessionStorage.getItem("notebook")));
  sheet.setSelectionRange(sheet.value.length, sheet.value.length);
}

export function generate() {
  const before = editor.sheet().value.slice(0, editor.sheet().selectionEnd);
  return change("generate", { cursor: [...before].length });
}

export async function undo() {
  await flush();
  if (view.parent !== null) await go(view.parent);
}

export async function banSelection() {
  const { value, selectionStart, selectionEnd } = editor.sheet();
  const phrase = value.slice(selectionStart, selectionEnd).trim();
  if (!phrase) throw new Error("Select the phrase to ban first.");
  await sampler.ban(phrase);
  notify(`Banned “${phrase}”. The list is in the Sampler tab, under Rules.`);
}

export const stop = () => post("notebook/stop", { id: view.id });
export const retry = () => change("retry");
export const replay = () => change("replay");
export const startNew = async () => (await flush(), show(await post("notebook/new")));
export const rename = () => list.rename();
export const discard = async () => (await flush(), list.discard());
export const save = async () => (await flush(), download(`/ui/notebook/export?id=${view.id}`));
export const setCount = (value) => void (count = value);
export const setColours = (value) => ((colours = value), open(view.id));
