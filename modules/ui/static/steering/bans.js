// Shows the lists of bans, each with a checkbox, and an editor for them.

import { box, download, element, fill, isShown, KeyedList, labelled, whenShown } from "../core/dom.js";
import { pickImports } from "../core/imports.js";
import { recall, remember } from "../core/journal.js";
import { address } from "../core/server.js";
import { coalesce } from "../core/timing.js";
import { TypedBox } from "../core/typed.js";
import { offerUndo } from "../widgets/bin.js";
import { button, menu } from "../widgets/buttons.js";
import { askText, dialog } from "../widgets/dialogs.js";
import { attempt, notify, quietly } from "../widgets/notices.js";

/** @typedef {import("../core/session.js").Session} Session */

const EXAMPLES = [
  ["ash", "whole words in any letter case, so not “washed”"],
  ["shiver*", "a star in a word is any letters"],
  ["not *, but", "a star alone is a few words of one sentence"],
  ["(his|her) breath", "one or the other"],
  ["suddenly ~ 0.2", "only rarer: one in five gets through"],
];

/** Returns a function that opens a list in the editor, which saves as the user types. @param {Session} session */
function editor(session) {
  const [input, state] = [element("textarea", { class: "code", rows: 14 }), element("small", { role: "status" })];
  const typed = new TypedBox(session, input, (error) => {
    fill(state, error instanceof Error ? `Not saved: ${error.message}` : "Saved");
    state.classList.toggle("note", Boolean(error));
  });
  const help = EXAMPLES.map(([line, meaning]) => element("li", {}, element("code", {}, line), ` ${meaning}`));
  const content = box("stack", labelled("One ban on each line", input), state, element("ul", { class: "faint" }, help));
  /** @param {string} name */
  async function edit(name) {
    const [key, stored] = [`bans/${name}`, await session.server.ask("bans/text", { name })];
    typed.show(null);
    typed.show(key, stored);
    if (recall(key)) {
      // Earlier releases kept an invalid list in browser storage, so that text is moved into the editor.
      input.value = recall(key);
      input.dispatchEvent(new Event("input"));
      remember(key, "");
    }
    const node = dialog(name, content);
    node.classList.add("large");
    input.focus();
    node.addEventListener("close", async () => {
      await quietly(typed.save);
      if (state.matches(".note")) notify(state.textContent ?? "", ["Edit again", () => edit(name)]);
    });
  }
  return edit;
}

/** @param {Session} session @param {import("../core/settings.js").Settings} settings */
export function banLists(session, settings) {
  const [{ server }, rows, edit] = [session, new KeyedList(element("ul")), editor(session)];
  const row = (/** @type {{name: string, is_on: boolean, is_saved: boolean}} */ { name, is_on, is_saved }) => {
    const input = element("input", { type: "checkbox", checked: is_on });
    input.onchange = () =>
      attempt(() =>
        server.ask("bans/turn", { id: settings.id, name, is_on: input.checked }).catch((error) => {
          input.checked = is_on;
          throw error;
        }),
      );
    const remove = async () => {
      await session.save();
      offerUndo(server, `“${name}” is in the Bin.`, { kind: "bans", id: await server.ask("bans/delete", { name }) });
    };
    return element(
      "li",
      { class: "row" },
      element("label", { class: "check grow" }, input, name),
      button("Edit", () => edit(name), { class: "link", "aria-label": `Edit ${name}` }),
      menu(`More about ${name}`, () => [
        ["Export", () => download(address("bans/export", { name }))],
        ["Delete", remove, !is_saved],
      ]),
    );
  };
  const refresh = coalesce(async () => {
    if (!isShown(node)) return;
    /** @type {Parameters<typeof row>[0][]} */
    const lists = await server.ask("bans/listed", { id: settings.id });
    rows.draw(lists.map((each) => [each.name, each, () => row(each)]));
  });
  const create = () =>
    askText({ title: "New list of bans", label: "Name of the list", value: "", yes: "Create list" }, async (name) =>
      edit(await server.ask("bans/create", { id: settings.id, name })),
    );
  const upload = async () => session.upload("bans/import_file", await pickImports(), { id: settings.id });
  const node = box(
    "field",
    element("h3", {}, "Lists of bans"),
    rows.parent,
    box("row", button("New list", create), button("Import lists", upload)),
  );
  settings.addEventListener("view", () => quietly(refresh));
  whenShown(node, () => quietly(refresh));
  return node;
}
