// The editor for standalone lorebooks and for those inside character cards.

import { box, download, element, fill, KeyedList, offerFocus } from "../core/dom.js";
import { pickImports } from "../core/imports.js";
import { address } from "../core/server.js";
import { coalesce } from "../core/timing.js";
import { offerUndo } from "../widgets/bin.js";
import { button, icon, menu } from "../widgets/buttons.js";
import { askText, dialog } from "../widgets/dialogs.js";
import { Form } from "../widgets/form.js";
import { attempt, quietly } from "../widgets/notices.js";
import { EntryForm } from "./entry.js";

/** @typedef {{owner: "lorebook" | "card", id?: number}} Book */

export class LorebookEditor {
  /** @type {Book} */
  #book = { owner: "lorebook" };
  /** @type {any} */
  #view = null;
  /** @type {string | null} */
  #entry = null;
  #shown = 200;
  /** @type {(id: number) => unknown} */
  #onNew = () => {};
  #books = element("select", { "aria-label": "Lorebook" });
  #search = element("input", { type: "search", "aria-label": "Find an entry", placeholder: "Find an entry" });
  #list = new KeyedList(element("ul", { "aria-label": "Entries", tabindex: -1 }));
  #empty = element("p", { class: "faint grow" });

  /** @param {import("../core/session.js").Session} session */
  constructor(session) {
    this.session = session;
    this.refresh = coalesce(() => this.#refresh());
    this.#books.onchange = () => attempt(() => this.#choose(Number(this.#books.value)));
    this.#search.oninput = () => quietly(this.refresh);
    const begin = async (/** @type {number | undefined} */ id) => {
      await this.#choose(id);
      if (id) await this.#onNew(id);
    };
    const importFiles = async () =>
      begin((await session.upload("lorebook/import_file", await pickImports())).at(-1)?.id);
    const create = () =>
      askText({ title: "New lorebook", label: "Name of the lorebook", value: "", yes: "Create" }, async (name) =>
        begin(await session.server.ask("lorebook/create", { name })),
      );
    this.bookControls = [this.#books, button("New lorebook", create), button("Import lorebooks", importFiles)];
    this.more = menu("More about this lorebook", () => this.#menu());
    this.entry = new EntryForm(
      session,
      (fields) => this.#ask("edit", { entry: this.#entry, fields }),
      button("Delete entry", () => this.#remove()),
    );
    this.options = new Form((fields) => this.#ask("set_options", { fields }));
    this.optionsNode = box(
      "stack",
      this.options.number("scan_depth", "Messages to search", 2),
      this.options.number("token_budget", "Budget, in tokens", 0, "None"),
      this.options.check("recursive_scanning", "Entries can trigger each other"),
      this.options.check("match_whole_words", "Keys match only whole words"),
      this.options.check("case_sensitive", "Letter case matters"),
    );
    const add = button([icon("plus"), "New entry"], () => this.#add(), { class: "new" });
    this.list = box("list", add, this.#search, this.#list.parent);
    this.node = box(
      "stack lorebooks",
      box("row wrap", this.bookControls, this.more),
      box("two-panes", this.list, this.entry.node, this.#empty),
    );
    session.server.on("online lorebook", () => this.node.isConnected && quietly(this.refresh));
  }

  /**
   * @param {Book} book
   * @param {(id: number) => unknown} onNew It is called for each book that is created or imported.
   */
  async open(book, onNew = () => {}) {
    [this.#book, this.#onNew] = [{ owner: book.owner }, onNew];
    await this.#choose(book.id);
    const title = book.owner === "card" ? `${this.#view.name}'s lorebook` : "Lorebooks";
    dialog(title, this.node).classList.add("large");
  }

  /** @param {number | undefined} id */
  #choose(id) {
    [this.#book, this.#entry, this.#search.value] = [{ ...this.#book, id: id ?? this.#book.id }, null, ""];
    return this.refresh();
  }

  /** @param {string} command */
  async #ask(command, fields = {}) {
    const book = this.#book;
    await this.session.save();
    const answer = await this.session.server.ask(`lorebook/${command}`, { ...book, ...fields });
    await this.refresh();
    return answer;
  }

  async #add() {
    await this.#showEntry(await this.#ask("add"));
  }

  /** @param {string} slot */
  async #showEntry(slot) {
    [this.#entry, this.#search.value] = [slot, ""];
    await this.refresh();
    this.#list.parent.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
    offerFocus(this.entry.fields.name.typed.input);
  }

  async #remove() {
    const book = { ...this.#book };
    this.#list.parent.focus({ preventScroll: true }); // A second press of Enter would delete the next entry.
    const id = await this.#ask("remove", { entry: this.#entry });
    offerUndo(this.session.server, "The entry is in the Bin.", { kind: "entry", id }, ({ slot }) => {
      if (book.owner === this.#book.owner && book.id === this.#book.id) return this.#showEntry(slot);
    });
  }

  /** @returns {[string, () => unknown, boolean?][]} */
  #menu() {
    const [{ server }, { id, owner }] = [this.session, this.#book];
    const texts = { title: "Rename lorebook", label: "Name of the lorebook", value: this.#view.name, yes: "Save name" };
    const discard = async () => {
      await server.ask("lorebook/delete", { id });
      offerUndo(server, "The lorebook is in the Bin.", { kind: "lorebook", id: Number(id) }, () => this.#choose(id));
    };
    return [
      ["The book's settings", () => dialog("The book's settings", this.optionsNode)],
      [
        "Export for SillyTavern",
        () => this.session.save().then(() => download(address("lorebook/export", this.#book))),
      ],
      ["Rename", () => askText(texts, (name) => server.ask("lorebook/rename", { id, name })), owner === "card"],
      ["Delete lorebook", discard, owner === "card"],
    ];
  }

  async #refresh() {
    const [{ server }, wanted, entry] = [this.session, this.#book, this.#entry];
    /** @type {[number, string][]} */
    const books = wanted.owner === "card" ? [[wanted.id ?? 0, ""]] : await server.ask("lorebook/listed");
    const book = { ...wanted, id: (books.find(([id]) => id === wanted.id) ?? books.at(0))?.[0] };
    const asked = { ...book, entry, words: this.#search.value, shown: this.#shown };
    const view = book.id ? await server.ask("lorebook/view", asked) : null;
    if (wanted !== this.#book || entry !== this.#entry) return;
    [wanted.id, this.#view, this.#entry] = [book.id, view, view?.entry ?? null];
    fill(
      this.#books,
      books.map(([value, name]) => element("option", { value, selected: value === book.id }, name)),
    );
    for (const each of this.bookControls) each.hidden = book.owner === "card" || (each === this.#books && !view);
    [this.more.hidden, this.list.hidden, this.#empty.hidden] = [!view, !view, Boolean(view?.fields)];
    const about = "An entry tells the model about a person, a place or a thing, whenever the story mentions it.";
    fill(this.#empty, this.#search.value ? "No entry has those words." : about);
    this.entry.show(`${book.owner}/${book.id}`, this.#entry, view?.fields ?? null);
    if (view) this.options.show(view.options);
    this.#drawList(view?.entries ?? [], view?.has_more);
  }

  /** @param {[slot: string, title: string, isOn: boolean][]} entries @param {boolean} hasMore */
  #drawList(entries, hasMore) {
    const item = (/** @type {string} */ slot, /** @type {string} */ title, /** @type {boolean} */ isOn) => {
      const choose = () => {
        this.#entry = slot;
        return this.refresh();
      };
      const label = element("span", { class: !isOn && "faint" }, title, !isOn && " (off)");
      return element("li", {}, button(label, choose, { class: "plain", "aria-current": slot === this.#entry || null }));
    };
    const showMore = () => {
      this.#shown *= 4;
      return this.refresh();
    };
    /** @type {Parameters<KeyedList["draw"]>[0]} */
    const rows = entries.map((each) => [each[0], [each, each[0] === this.#entry], () => item(...each)]);
    if (hasMore)
      rows.push([-1, null, () => element("li", { class: "faint" }, button("Show more", showMore, { class: "plain" }))]);
    this.#list.draw(rows);
  }
}
