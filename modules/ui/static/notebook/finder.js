// The notebook's bar for find and replace, which is the panel of CodeMirror's search.

import { box, element } from "../core/dom.js";
import { throttle } from "../core/timing.js";
import {
  closeSearchPanel,
  EditorView,
  findNext,
  findPrevious,
  getSearchQuery,
  openSearchPanel,
  replaceAll,
  replaceNext,
  SearchQuery,
  search,
  setSearchQuery,
} from "../vendor/codemirror.js";
import { button, iconButton } from "../widgets/buttons.js";
import { notify } from "../widgets/notices.js";

/** Returns a pattern for the text in which straight and curly quotation marks are alike. @param {string} text */
const pattern = (text) =>
  text
    .replaceAll(/[\\^$.*+?()[\]{}|/]/g, "\\$&")
    .replaceAll(/['‘’ʼ]/g, "['‘’ʼ]")
    .replaceAll(/["“”„]/g, '["“”„]');

/** @param {import("../vendor/codemirror.js").EditorState} state */
function matches(state) {
  const query = getSearchQuery(state);
  return query.valid ? [...{ [Symbol.iterator]: () => query.getCursor(state) }] : [];
}

export class Finder {
  #query = element("input", { "aria-label": "Find", placeholder: "Find" });
  #replacement = element("input", { "aria-label": "Replace with", placeholder: "Replace with" });
  #matchCase = element("input", { type: "checkbox" });
  #wholeWord = element("input", { type: "checkbox" });
  #count = element("span", { class: "faint", role: "status" });
  extension = search({
    createPanel: (view) => this.#panel(view),
    scrollToMatch: (range) => EditorView.scrollIntoView(range, { yMargin: 80 }),
  });

  /** Opens the bar, to search for the selected text. @param {import("./editor.js").Editor} editor */
  open({ view, selectedText }) {
    if (/^.{1,99}$/.test(selectedText)) this.#query.value = selectedText;
    openSearchPanel(view);
    this.#setQuery(view);
    this.#query.focus();
    this.#query.select();
  }

  /** Selects the first match of a word. @param {import("./editor.js").Editor} editor @param {string} word */
  goTo(editor, word) {
    this.#query.value = word;
    editor.moveTo(0);
    openSearchPanel(editor.view);
    this.#search(editor.view);
  }

  /** @param {EditorView} view @returns {import("../vendor/codemirror.js").Panel} */
  #panel(view) {
    const run = (/** @type {(view: EditorView) => unknown} */ command) => () => this.#query.value && command(view);
    const close = () => {
      closeSearchPanel(view);
      view.focus();
    };
    const replaceEvery = () => {
      const { length } = matches(view.state);
      if (replaceAll(view)) notify(`Replaced ${length} ${length === 1 ? "match" : "matches"}.`);
    };
    const steps = [
      iconButton("up", "Previous match", run(findPrevious)),
      iconButton("down", "Next match", run(findNext)),
    ];
    const dom = box(
      "finder",
      box("row", this.#query, this.#count, steps),
      box("row", this.#replacement, button("Replace", run(replaceNext)), button("Replace all", run(replaceEvery))),
      box(
        "row",
        element("label", { class: "check" }, this.#matchCase, "Match case"),
        element("label", { class: "check" }, this.#wholeWord, "Whole word"),
        iconButton("close", "Close find", close),
      ),
    );
    dom.oninput = ({ target }) => (target === this.#replacement ? this.#setQuery(view) : this.#search(view));
    dom.onkeydown = ({ key, target, shiftKey, isComposing }) => {
      if (isComposing) return;
      if (key === "Escape") close();
      else if (key === "Enter" && target === this.#query) run(shiftKey ? findPrevious : findNext)();
      else if (key === "Enter" && target === this.#replacement) run(replaceNext)();
    };
    const countSoon = throttle(() => this.#drawCount(view), 100);
    return { dom, top: true, update: ({ transactions }) => transactions.length && countSoon() };
  }

  /** @param {EditorView} view */
  #setQuery(view) {
    const [replace, caseSensitive] = [this.#replacement.value.split("$").join("$$"), this.#matchCase.checked];
    const query = { search: pattern(this.#query.value), regexp: true, literal: true, replace, caseSensitive };
    view.dispatch({ effects: setSearchQuery.of(new SearchQuery({ ...query, wholeWord: this.#wholeWord.checked })) });
  }

  /** Selects the first match from the start of the selection on. @param {EditorView} view */
  #search(view) {
    this.#setQuery(view);
    view.dispatch({ selection: { anchor: view.state.selection.main.from } });
    if (this.#query.value) findNext(view);
  }

  /** @param {EditorView} view */
  #drawCount({ state }) {
    const [found, { from, to }] = [matches(state), state.selection.main];
    const current = found.findIndex((match) => match.from === from && match.to === to) + 1;
    const words = this.#query.value && (current ? `${current} of ${found.length}` : `${found.length} found`);
    if (this.#count.textContent !== words) this.#count.textContent = words;
  }
}
