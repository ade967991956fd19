// The Notebook tab.

import { box, element, fill, isShown, offerFocus, whenShown } from "../core/dom.js";
import { count } from "../core/format.js";
import { recall, remember } from "../core/journal.js";
import { isRefusal, isStale } from "../core/server.js";
import { difference } from "../core/splices.js";
import { coalesce, throttle } from "../core/timing.js";
import { ContextPage } from "../story/context.js";
import { LorebookEditor } from "../story/lorebooks.js";
import { MemoryPage } from "../story/memory.js";
import { button, iconButton, menu } from "../widgets/buttons.js";
import { closeAlternatives, forgetToken } from "../widgets/chart.js";
import { DocumentList } from "../widgets/documents.js";
import { Frame } from "../widgets/frame.js";
import { modelState } from "../widgets/masthead.js";
import { attempt, notify, quietly } from "../widgets/notices.js";
import { Panel } from "../widgets/panel.js";
import { Continuation } from "./continuation.js";
import { Finder } from "./finder.js";
import { History } from "./history.js";
import { Marks } from "./marks.js";
import { Proposal } from "./proposal.js";
import { Sheet } from "./sheet.js";
import { NotebookSync } from "./sync.js";
import { Tools } from "./tools.js";

export class NotebookTab {
  id = 0;
  /** @type {any} This is the server's state as of the last sync. */
  state = null;
  /** @type {NotebookSync} */
  #text;
  /** @type {Set<NotebookSync>} Notebooks that were open earlier stay here until their edits are saved. */
  #closedSyncs = new Set();
  /** @type {WeakMap<NotebookSync, import("../core/journal.js").Slot>} */
  #slots = new WeakMap();
  #autoScroll = false;
  /** @type {Promise<unknown>} */
  #commands = Promise.resolve();
  #wordCount = element("span", { id: "words" });
  #saved = element("span", { id: "saved" });
  #count = element(
    "select",
    { "aria-label": "Versions at once", title: "Versions at once" },
    [1, 2, 3, 4].map((value) => element("option", { value }, `${value}×`)),
  );

  /** @param {HTMLElement} root @param {import("../core/session.js").Session} session @param {import("../core/settings.js").Fields} fields */
  constructor(root, session, fields) {
    this.root = root;
    this.session = session;
    const saveSoon = throttle(() => this.#save().catch(() => {}), 400); // The journal records errors.
    this.sheet = new Sheet((splice) => {
      this.#text.add(splice);
      this.#recordUnsaved(this.#text);
      closeAlternatives();
      saveSoon();
    });
    this.#text = this.#newSync(0);
    this.marks = new Marks(this);
    this.mark = coalesce(() => this.marks.draw());
    this.continuation = new Continuation(this);
    this.countSoon = throttle(() => this.#drawWordCount(), 500);
    this.finder = new Finder(this.sheet, () => quietly(this.mark));
    this.history = new History(this);
    this.tools = new Tools(this, this.#count);
    this.proposal = new Proposal(
      (choice) => this.#changeBy("decide", { choice }),
      () => this.#command("propose_again", () => ({ count: this.#count.value })),
    );
    this.context = new ContextPage(this);
    this.memory = new MemoryPage(this.context, new LorebookEditor(session));
    const begin = async () => this.open(await session.server.ask("notebook/begin"));
    this.list = new DocumentList(session, "notebook", {
      open: (id, word) => this.open(id).then(() => word && this.finder.goTo(word)),
      begin,
    });
    const pages = { Memory: this.memory.node, Context: this.context.node, History: this.history.node };
    this.panel = new Panel(this, "notebook", fields, pages);
    this.buttons = {
      undo: iconButton("undo", "Undo", () => this.go("undo")),
      redo: iconButton("redo", "Redo", () => this.go("redo")),
      retry: button("Retry", () =>
        this.#write("retry", () => ({ node: this.state.version[0], count: this.#count.value })),
      ),
      stop: button("Stop", () => this.#command("stop"), { hidden: true }),
      generate: button("Generate", () => this.tools.generate(), { class: "primary", title: "Ctrl+Enter" }),
    };
    const { undo, redo, ...writers } = this.buttons;
    const tools = [
      undo,
      redo,
      iconButton("find", "Find and replace", () => this.finder.open()),
      menu("More about this notebook", () => this.#menu()),
    ];
    const under = box(
      "under",
      modelState(session),
      this.proposal.node,
      this.continuation.nodes,
      this.tools.node,
      box(
        "tools",
        box("facts", this.#wordCount, this.#saved, this.context.status),
        this.marks.node,
        Object.values(writers),
      ),
    );
    this.frame = new Frame(root, {
      list: this.list.node,
      panel: this.panel.node,
      tools,
      main: [this.finder.node, this.sheet.node, under],
    });
    this.#listen();
    const start = coalesce(
      async () => this.id || this.open(recall("notebook") ?? (await session.server.ask("notebook/latest"))),
    );
    session.server.on("online", () => quietly(start));
    quietly(() => session.recover().then(start));
  }

  #listen() {
    const [{ root, session, sheet }, { server }] = [this, this.session];
    session.savers.add(() => this.#save());
    addEventListener("pagehide", () => this.#rememberCursor());
    server.on("online notebook", ({ id }) => this.id && (id ?? this.id) === this.id && quietly(() => this.#catchUp()));
    server.on("wrote", (event) => event.id === this.id && this.#grow(event));
    whenShown(root, () => this.state && session.select("document", { id: this.id, title: this.state.title }));
    sheet.input.addEventListener("selectionchange", () => {
      this.tools.show(Boolean(this.state?.writing));
      this.context.measureSoon();
    });
    let top = 0;
    sheet.node.addEventListener("scroll", () => {
      this.#autoScroll &&=
        sheet.node.scrollTop >= top - 2 ||
        sheet.node.scrollTop + sheet.node.clientHeight >= sheet.node.scrollHeight - 2;
      top = sheet.node.scrollTop;
      closeAlternatives();
    });
    sheet.input.addEventListener("beforeinput", (event) => {
      if (!event.inputType.startsWith("history")) return;
      event.preventDefault();
      attempt(() => this.go(event.inputType === "historyUndo" ? "undo" : "redo"));
    });
    document.addEventListener("keydown", (event) => {
      const action = isShown(root) && !event.isComposing && this.#shortcut(event);
      if (!action) return;
      event.preventDefault();
      attempt(action);
    });
  }

  /** @param {KeyboardEvent} event @returns {(() => unknown) | false | undefined} */
  #shortcut({ key, code, target, ctrlKey, metaKey, shiftKey, altKey }) {
    if (document.querySelector("dialog[open]")) return false;
    if (key === "Escape")
      return this.state?.writing && !document.querySelector(":popover-open") && (() => this.#command("stop"));
    if (altKey)
      return code === "KeyA" && !ctrlKey && target === this.sheet.input && (() => this.marks.showAlternatives(null));
    const isElsewhere = target !== this.sheet.input && target instanceof Element && target.matches("input, textarea");
    const history = { z: () => this.go(shiftKey ? "redo" : "undo"), y: () => this.go("redo") };
    const actions = { enter: () => this.tools.generate(), f: () => this.finder.open(), ...(!isElsewhere && history) };
    return (ctrlKey || metaKey) && actions[/** @type {keyof typeof actions} */ (key.toLowerCase())];
  }

  /** @returns {[string, () => unknown, boolean?][]} */
  #menu() {
    const [phrase, run] = [this.sheet.text.slice(...this.sheet.selection).trim(), this.state?.run];
    const ban = () => this.panel.settings.ask("ban", { phrase }).then(() => notify(`Banned “${phrase}”.`));
    const replay = () => this.#write("replay", () => ({ node: this.state.version[0] }));
    return [
      ["Ban selection", ban, !phrase],
      [run ? `Replay with seed ${run.seed}` : "Replay", replay, !run],
      ...this.list.entries({ txt: "text", md: "Markdown" }),
    ];
  }

  /** @param {number} id */
  async open(id) {
    const { sheet } = this;
    this.frame.closeOverlays();
    if (id === this.id) return offerFocus(sheet.input, { preventScroll: true });
    forgetToken(this.session, "notebook");
    if (this.id) {
      this.#rememberCursor();
      this.#leave(id);
    }
    [this.id, this.#text.id, this.state] = [id, id, null];
    this.panel.settings.show(id);
    this.memory.show(id);
    sheet.markContextStart(null);
    if (isShown(this.root)) offerFocus(sheet.input, { preventScroll: true });

    const wasTyped = Boolean(this.#text.unsaved);
    await this.#catchUp();
    const { cursor, length } = recall(`cursor ${id}`) ?? {};
    if (id === this.id && length === sheet.length && !wasTyped && !this.#text.unsaved) sheet.select(cursor);
    sheet.reveal(sheet.selection[0]);
    await this.#save();
  }

  /** Stores the cursor with the text's length, so that it is not restored if the text changes elsewhere. */
  #rememberCursor() {
    if (this.state) remember(`cursor ${this.id}`, { cursor: this.sheet.selection[0], length: this.sheet.length });
  }

  /** @param {number} id */
  #newSync(id) {
    const { sheet } = this;
    const editor = {
      apply: (/** @type {any} */ splice) => sheet.apply(splice),
      length: () => sheet.length,
      changed: (/** @type {any} */ state) => this.#show(state),
    };
    return new NotebookSync(this.session.server, { id, version: [0, 0], edits: [] }, editor);
  }

  async #catchUp() {
    const text = this.#text;
    try {
      await this.#sync(text);
    } catch (error) {
      if (!isStale(error)) throw error;
      if (text !== this.#text) return;
      // After a backup is restored, the notebook may exist without the version that this tab has.
      if (text.version[0] || text.isGone) return this.#reload();
      const latest = await this.session.server.ask("notebook/latest");
      if (text === this.#text) await this.open(latest);
    }
  }

  /** Reloads the notebook from the server. @returns {Promise<void>} */
  #reload() {
    this.#leave(this.id);
    return this.#catchUp();
  }

  /** Clears the editor for notebook `id`. The previous text's unsaved edits are still sent. @param {number} id */
  #leave(id) {
    this.#text.editor = null;
    if (!this.#text.isGone) this.#closedSyncs.add(this.#text);
    this.sheet.apply({ start: 0, removed: this.sheet.length, text: "" });
    this.#text = this.#newSync(id);
  }

  /** Saves every notebook's edits. One notebook's failure does not hold up the others. */
  async #save() {
    const save = async (/** @type {NotebookSync} */ text) => {
      if (text.id && text.unsaved) await (text === this.#text ? this.#catchUp() : this.#sync(text));
      this.#recordUnsaved(text);
      if (text !== this.#text && !text.unsaved) this.#closedSyncs.delete(text);
    };
    const earlier = [...this.#closedSyncs].map((text) => save(text).catch(() => {})); // The journal records errors.
    await Promise.all([...earlier, save(this.#text)]);
  }

  /** @param {NotebookSync} text */
  async #sync(text) {
    try {
      await text.sync();
    } catch (error) {
      if (text.unsaved && !text.isGone) {
        // The server may no longer have the text around the edits either, so the user is offered all of it.
        const whole = isStale(error) && text.editor && { text: this.sheet.text };
        this.#slot(text).write({ ...text.unsaved, ...whole });
        this.#slot(text).fail(error);
        text.isGone = isStale(error);
        if (text.isGone) this.#closedSyncs.delete(text);
        if (!isRefusal(error)) this.session.retrySoon();
      }
      throw error;
    }
  }

  /** @param {NotebookSync} text */
  #slot(text) {
    const discard = () => {
      text.edits = [];
      if (text === this.#text) quietly(() => this.#reload());
    };
    const slot = this.#slots.get(text) ?? this.session.journal.slot(`notebook/${text.id}`, discard);
    this.#slots.set(text, slot);
    return slot;
  }

  /** @param {NotebookSync} text */
  #recordUnsaved(text) {
    if (text.id && !text.isGone) this.#slot(text).write(text.unsaved);
    const words = this.#text.unsaved ? "Saving…" : "Saved";
    if (this.#saved.textContent !== words) this.#saved.textContent = words;
  }

  /** @param {any} state */
  #show(state) {
    const [{ undo, redo, retry, stop, generate }, { id }, isFirst] = [this.buttons, this, !this.state];
    const wasWriting = this.state?.writing;
    this.state = state;
    this.#recordUnsaved(this.#text);
    if (this.frame.title.textContent !== state.title) fill(this.frame.title, state.title);
    if (isFirst) remember("notebook", id, false);
    this.list.show({ id, title: state.title });
    if (isFirst && isShown(this.root)) this.session.select("document", { id, title: state.title });
    this.root.classList.toggle("writing", Boolean(state.writing));
    [undo.disabled, redo.disabled, retry.disabled] = [!state.can_undo, !state.can_redo, !state.run];
    [stop.hidden, generate.hidden] = [!state.writing, Boolean(state.writing)];
    this.continuation.drawSiblings();
    this.continuation.drawBanned();
    this.tools.show(Boolean(state.writing));
    this.proposal.show(state.proposal, Boolean(state.writing));
    this.context.measureSoon();
    if (this.#autoScroll) this.sheet.reveal(this.#spanEnd());
    if (wasWriting && !state.writing) this.#autoScroll = false;
    this.countSoon();
    quietly(this.mark);
    quietly(this.history.refresh);
  }

  #drawWordCount() {
    const words = this.sheet.words();
    fill(this.#wordCount, `${count(words)} ${words === 1 ? "word" : "words"}`);
  }

  /** Returns the position at which the current continuation ends. */
  #spanEnd() {
    const { start, siblings, version } = this.state;
    return start + (siblings.find((/** @type {number[]} */ [id]) => id === version[0])?.[1].length ?? 0);
  }

  /** @param {{lengths: number[], texts: string[]}} event */
  #grow({ lengths, texts }) {
    const { writing, siblings, version } = this.state ?? {};
    const added = (/** @type {number} */ node) => texts[writing.indexOf(node)] ?? "";
    const splice = writing && {
      start: this.#spanEnd(),
      removed: 0,
      text: added(version[0]).replaceAll("\r", "\u200b"),
    };
    if (!splice || !this.#text.grow([version[0], lengths[writing.indexOf(version[0])]], splice))
      return quietly(() => this.#catchUp());
    for (const sibling of siblings) sibling[1] += added(sibling[0]);
    this.continuation.drawSiblings();
    if (this.#autoScroll) this.sheet.reveal(this.#spanEnd());
    this.countSoon();
  }

  /** Returns whether the editor holds exactly this stored version. @param {number} id @param {number[]} version */
  shows(id, version) {
    return id === this.id && !this.#text.unsaved && String(version) === String(this.#text.version);
  }

  /**
   * Generates again from an alternative to one of the tokens.
   * @param {{node: number, index: number, token: number, probability?: number}} choice
   */
  async fork(choice) {
    const losesMore = choice.node !== this.state.version[0];
    await this.#write("fork", () => choice);
    if (losesMore)
      notify("The text is back at that point. What came later is kept in History.", ["Undo", () => this.go("undo")]);
  }

  /** @returns {import("../story/context.js").Place | null} */
  place() {
    const isSettled = this.state && !this.state.writing && !this.#text.unsaved;
    return isSettled
      ? { id: this.id, cursor: [this.#text.version, this.sheet.selection[1]], ...this.tools.next }
      : null;
  }

  /** @param {number | null} place */
  markContextStart(place) {
    this.sheet.markContextStart(place);
  }

  /** @param {number} place */
  revealContextStart(place) {
    this.frame.closeOverlays();
    this.sheet.reveal(place);
  }

  /** @param {object} task */
  generate(task) {
    return this.#write("generate", () => ({ ...this.#taskFields(task), cursor: this.sheet.selection[1] }));
  }

  /** @param {object} task */
  propose(task) {
    return this.#command("propose", () => ({ ...this.#taskFields(task), span: this.sheet.selection }));
  }

  /** @param {object} task */
  #taskFields(task) {
    return { version: this.#text.version, count: this.#count.value, task };
  }

  /** @param {number | "undo" | "redo"} to */
  go(to) {
    return this.#changeBy("go", { to }, typeof to === "string");
  }

  /**
   * Runs a command that changes the text, then scrolls to the change.
   * @param {string} command @param {Record<string, any>} fields
   */
  async #changeBy(command, fields, returnsFocus = true) {
    const before = this.sheet.text;
    if (!(await this.#command(command, () => fields, returnsFocus))) return;
    const { start, removed, text } = difference(before, this.sheet.text);
    if (!removed && !text) return;
    if (!this.#text.unsaved) this.sheet.select(start + text.length);
    this.sheet.reveal(start + text.length);
  }

  /** @param {string} name @param {() => Record<string, any>} fields */
  async #write(name, fields) {
    if (!(await this.#command(name, fields))) return;
    this.#autoScroll = true;
    if (!this.#text.unsaved) this.sheet.select(this.#spanEnd());
    this.sheet.reveal(this.#spanEnd());
  }

  /**
   * Queues a command to run after all typing is saved. The result is false if another notebook is open by then.
   * @param {string} name @param {() => Record<string, any>} fields
   */
  #command(name, fields = () => ({}), returnsFocus = true) {
    const { id } = this;
    if (returnsFocus) this.sheet.input.focus({ preventScroll: true });
    const done = this.#commands.then(async () => {
      await this.session.save();
      if (id !== this.id) return false;
      await this.session.server.ask(`notebook/${name}`, { id, ...fields() });
      await this.#catchUp();
      return id === this.id && Boolean(this.state);
    });
    this.#commands = done.catch(() => {});
    return done;
  }
}
