// The Chat tab. The server holds the chat; this shows it and asks for changes.

import { DocumentList } from "./documents.js";
import { $, attempt, button, dialog, download, element, follow, latestOnly, mounted, post, trigger, upload } from "./page.js";
import * as sampler from "./sampler.js";
import * as transcript from "./transcript.js";

const PAGE = 40;
let view = { id: 0, revision: 0, setup: {} };
let shown = PAGE;
let attachments = [];
let nextMessage = "";
let importedCharacter = 0;
let savingSetup = null;
let isChanging = false;

const list = new DocumentList("chat", () => view, open);
const messageBox = () => $("#message textarea, #message input");
const lead = () => $("#lead input, #lead textarea").value;

async function about(more = {}) {
  const settings = await sampler.fields();
  await savingSetup;
  return { id: view.id, revision: view.revision, setup: view.setup, shown, settings, lead: lead(), ...more };
}

function show(next, toEnd = false) {
  const needsSetup = JSON.stringify(next.setup) !== JSON.stringify(view.setup);
  view = next;
  sessionStorage.setItem("chat", view.id);
  $("#chat-tab").classList.toggle("writing", view.writing !== null);
  transcript.draw(view, actions, toEnd);
  if (needsSetup) trigger("setup");
  attempt(() => list.refresh());
  if (view.writing === null) measure();
  else attempt(watch);
}

async function open(id, toEnd = true) {
  if (id !== view.id) shown = PAGE;
  try {
    show(await post("chat/view", { id, shown }), toEnd);
  } catch (error) {
    if (!error.isStale) throw error;
    await open(0);
  }
}

async function watch() {
  const watched = view;
  let turn = "";
  const add = view.writing ? transcript.growing(view.writing) : (text) => setMessage((turn += text));
  try {
    await follow("chat", view.id, () => view === watched, add);
  } finally {
    if (view === watched) await open(view.id, false);
  }
}

async function change(name, more, toEnd = false) {
  if (isChanging) return false;
  isChanging = true;
  try {
    show(await post(`chat/change/${name}`, await about(more)), toEnd);
    return true;
  } catch (error) {
    if (error.isStale && name === "edit") view.revision = (await post("chat/view", { id: view.id, shown: 1 })).revision;
    else if (error.isStale) await open(view.id);
    throw error;
  } finally {
    isChanging = false;
  }
}

export const measure = latestOnly(async () => {
  const measured = view;
  const context = await about().then((body) => post("chat/context", body)).catch(() => null);
  if (!context || view !== measured) return;
  $("#context meter").value = context.used / context.size;
  $("#context span").textContent = `${context.used.toLocaleString("en")} of ${context.size.toLocaleString("en")} tokens`;
  transcript.markCut(context.first_kept);
});

const actions = {
  regenerate: (message) => change("regenerate", { message: message.id }),
  extend: (message) => change("extend", { message: message.id }),
  swipe: (message, step) => change("swipe", { message: message.id, number: message.current + step }),
  branch: (message) => change("branch", { message: message.id }, true),
  edit: (message) => transcript.editing(message, (text) => change("edit", { message: message.id, text }), () => open(view.id, false)),
  remove(message) {
    const confirm = () => (box.close(), change("remove", { message: message.id }));
    const box = dialog("Delete this message?", element("p", {}, message.text.slice(0, 200)), button("Delete message", confirm));
  },
  async showTokens(message) {
    const place = { id: view.id, message: message.id };
    const pick = async (number) => sampler.inspect(await post("chat/position", { ...place, number }));
    transcript.showingTokens(message, await post("chat/tokens", place), pick);
  },
  showEarlier: () => ((shown += 3 * PAGE), open(view.id, false)),
};

function setMessage(text) {
  nextMessage = text;
  trigger("message");
}

function setAttachments(next) {
  attachments = next;
  const chip = (each) => button(`${each.name} ×`, () => setAttachments(attachments.filter((other) => other !== each)), { class: "chip", "aria-label": `Remove ${each.name}` });
  $("#attachments").replaceChildren(...attachments.map(chip));
}

export async function start() {
  await mounted("#transcript");
  await mounted("#chat-list");
  await open(Number(sessionStorage.getItem("chat")));
}

// The box is emptied only once the message is stored.
export async function send() {
  const text = messageBox().value;
  if (!(await change("send", { text, attachments }, true))) return;
  setMessage(messageBox().value.replace(text, ""));
  setAttachments([]);
}

export async function showPrompt() {
  const { prompt, used } = await post("chat/context", await about({ text: messageBox().value, attachments }));
  dialog(`The next prompt (${used} tokens)`, element("pre", { tabindex: 0 }, prompt));
}

const saveSetup = latestOnly(async () => {
  const changed = view;
  try {
    changed.revision = (await post("chat/setup", { id: view.id, revision: view.revision, setup: view.setup })).revision;
  } catch (error) {
    if (error.isStale) await open(view.id);
    throw error;
  }
});

export function changeSetup(system, user_name, persona) {
  const setup = { ...view.setup, system, user_name, persona };
  // Gradio reports a change for the values of a newly opened chat too.
  if (!document.activeElement.closest("#chat-setup") || JSON.stringify(setup) === JSON.stringify(view.setup)) return;
  view.setup = setup;
  savingSetup = attempt(saveSetup);
}

export async function begin(character) {
  if (!character) throw new Error("Choose a character first, or save or import one.");
  shown = PAGE;
  show(await post("chat/begin", { setup: { ...view.setup, character } }), true);
}

export async function importChats() {
  const imported = await upload("chat/import", ".json,.jsonl");
  if (imported.length) await open(imported.at(-1));
}

export async function importCards() {
  importedCharacter = (await upload("chat/import-card", ".json,.png,.yaml,.yml")).at(-1);
  if (importedCharacter) await trigger("characters");
}

export function exportCard(character) {
  if (!character) throw new Error("Choose a character first.");
  download(`/ui/chat/export-card?id=${character}`);
}

export const stop = () => post("chat/stop", { id: view.id });
export const impersonate = () => change("impersonate", { text: messageBox().value });
export const attach = async () => setAttachments([...attachments, ...(await upload("chat/attach", ".txt,.md,.pdf,text/*"))]);
export const startNew = () => open(0).then(() => messageBox().focus());
export const rename = () => list.rename();
export const discard = () => list.discard();
export const save = (suffix) => download(`/ui/chat/export?id=${list.stored().id}&suffix=${suffix}`);
export const takeMessage = () => nextMessage;
export const takeSetup = () => [view.setup.system, view.setup.user_name, view.setup.persona];
export const takeCharacter = () => importedCharacter;
