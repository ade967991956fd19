// The list of characters and their editor. Each field is saved as the user types.

import { arrange, box, download, element, fill, KeyedList, offerFocus, pickFiles } from "../core/dom.js";
import { pickImports } from "../core/imports.js";
import { address } from "../core/server.js";
import { coalesce } from "../core/timing.js";
import { typedField } from "../core/typed.js";
import { offerUndo } from "../widgets/bin.js";
import { button, icon, menu } from "../widgets/buttons.js";
import { dialog } from "../widgets/dialogs.js";
import { quietly } from "../widgets/notices.js";

/** @typedef {{id: number, name: string, about: string, picture: number, greetings: number, has_archive: boolean}} Character */

/** @type {[name: string, label: string, rows: number, help?: string][]} */
const FIELDS = [
  ["description", "Description", 5, "{{char}} and {{user}} stand for the two names, here and below."],
  ["personality", "Personality", 2],
  ["scenario", "Scenario", 2],
  ["first_mes", "Greeting", 4],
  ["mes_example", "Example dialogue", 3],
  [
    "system_prompt",
    "The card's own instructions",
    2,
    "They replace the chat's system prompt; {{original}} stands for that.",
  ],
  ["post_history_instructions", "Instructions after the history", 2],
  ["nickname", "Nickname", 1, "Takes the name's place in the prompt."],
  ["creator_notes", "Notes", 2, "For people; the model does not see them."],
];

/** @param {{id: number, name: string, picture: number}} character Its `picture` is a version number for the image. */
export function portrait({ id, name, picture }) {
  if (picture)
    return element("img", { class: "portrait", src: address("character/picture", { id, picture }), alt: "" });
  return element(
    "span",
    { class: "portrait", style: `--hue: ${(id * 137 + 40) % 360}`, "aria-hidden": true },
    [...name][0],
  );
}

class Characters {
  #chosen = 0;
  #list = new KeyedList(element("ul"));
  #picture = box("picture");
  #hasArchive = false;
  #greetings = box("stack");
  /** @type {Map<string, ReturnType<typeof typedField>>} */
  #fields = new Map();

  /** @param {import("./tab.js").ChatTab} tab */
  constructor(tab) {
    const { session } = tab;
    this.session = session;
    this.refresh = coalesce(() => this.#refresh());
    const ask = async (/** @type {string} */ command, fields = {}) => {
      await session.save();
      return session.server.ask(`character/${command}`, fields);
    };
    const name = this.#field("name", "Name", 1);
    const create = async () => {
      await this.#choose(await ask("create"));
      await name.typed.pull();
      if (offerFocus(name.typed.input)) name.typed.input.select();
    };
    const importCards = async () =>
      this.#choose((await session.upload("character/import_file", await pickImports())).at(-1)?.id);
    const setPicture = async () =>
      session.upload("character/set_picture", await pickFiles("image/*", false), { id: this.#chosen });
    const begin = async () => {
      await session.save();
      this.node.closest("dialog")?.close();
      await tab.begin(this.#chosen);
    };
    const more = menu("More about this character", () => {
      const id = this.#chosen;
      const save = (/** @type {string} */ suffix) =>
        session.save().then(() => download(address("character/export", { id, suffix })));
      const discard = async () => {
        await ask("delete", { id });
        offerUndo(session.server, "The character is in the Bin.", { kind: "character", id }, () => this.#choose(id));
      };
      return [
        ["Duplicate", async () => this.#choose(await ask("duplicate", { id }))],
        ["Export as PNG", () => save("png")],
        ["Export as JSON", () => save("json")],
        ["Export as CHARX", () => save("charx"), !this.#hasArchive],
        ["Delete character", discard],
      ];
    });
    const fields = FIELDS.map((each) => this.#field(...each).node);
    const actions = box(
      "row",
      button("Chat with character", begin, { class: "primary" }),
      button("Choose a picture", setPicture),
      button("Lorebook", () => tab.lorebooks.open({ owner: "card", id: this.#chosen })),
      more,
    );
    this.editor = box(
      "stack editor",
      box("identity", this.#picture, box("grow stack", name.node, actions)),
      fields.slice(0, 4),
      this.#greetings,
      fields.slice(4),
    );
    const list = box(
      "list",
      button([icon("plus"), "New character"], create, { class: "new" }),
      this.#list.parent,
      box("foot", button("Import cards", importCards, { class: "plain" })),
    );
    this.node = box("characters two-panes", list, this.editor);
    session.server.on("online character", () => this.node.isConnected && quietly(this.refresh));
  }

  /** @param {string} name @param {string} label @param {number} rows */
  #field(name, label, rows, help = "") {
    const field = this.#fields.get(name) ?? typedField(this.session, label, rows, help);
    this.#fields.set(name, field);
    return field;
  }

  /** @param {number | undefined} id */
  #choose(id) {
    this.#chosen = id ?? this.#chosen;
    return this.refresh();
  }

  /** @param {number | undefined} first */
  async open(first) {
    await this.#choose(first);
    dialog("Characters", this.node).classList.add("large");
  }

  async #refresh() {
    const wanted = this.#chosen;
    /** @type {Character[]} */
    const found = await this.session.server.ask("character/listed");
    if (wanted !== this.#chosen) return;
    const chosen = found.find(({ id }) => id === wanted) ?? found.at(0);
    this.#chosen = chosen?.id ?? 0;
    const entry = (/** @type {Character} */ each) =>
      element(
        "li",
        {},
        button([portrait(each), element("span", {}, each.name)], () => this.#choose(each.id), {
          class: "plain",
          "aria-current": each === chosen || null,
        }),
      );
    this.#list.draw(found.map((each) => [each.id, [each.name, each.picture, each === chosen], () => entry(each)]));
    this.editor.hidden = !chosen;
    const greetings = Array.from(
      { length: chosen ? chosen.greetings + 1 : 0 },
      (_, n) => this.#field(`greeting-${n}`, `Other greeting ${n + 1}`, 2).node,
    );
    arrange(this.#greetings, greetings);
    for (const [name, { typed, node }] of this.#fields)
      typed.show(chosen && this.editor.contains(node) ? `character/${chosen.id}/${name}` : null);
    if (!chosen) return;
    fill(this.#picture, portrait(chosen));
    this.#hasArchive = chosen.has_archive;
  }
}

/** Returns a function that opens the editor at the chat's character. @param {import("./tab.js").ChatTab} tab */
export function charactersOpener(tab) {
  const characters = new Characters(tab);
  return () => characters.open(tab.view?.character?.id);
}
