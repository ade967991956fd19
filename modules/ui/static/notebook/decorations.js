// Layers of decorations on the notebook's text. CodeMirror moves them along as the text changes.

import { element } from "../core/dom.js";
import { Decoration, EditorView, StateEffect, StateField, WidgetType } from "../vendor/codemirror.js";

/** @typedef {import("../vendor/codemirror.js").DecorationSet} DecorationSet */

/** Creates a layer, which is an extension of the editor. A mark is dropped when an edit cuts into it. */
function layer() {
  /** @type {import("../vendor/codemirror.js").StateEffectType<DecorationSet>} */
  const replace = StateEffect.define();
  const extension = StateField.define({
    create: () => Decoration.none,
    update(decorations, { changes, effects }) {
      let kept = decorations;
      changes.iterChangedRanges((filterFrom, filterTo) => {
        kept = kept.update({ filterFrom, filterTo, filter: (from, to) => to <= filterFrom || from >= filterTo });
      });
      return effects.find((effect) => effect.is(replace))?.value ?? kept.map(changes);
    },
    provide: (field) => EditorView.decorations.from(field),
  });
  /** @param {EditorView} view @param {import("../vendor/codemirror.js").Range<Decoration>[]} ranges */
  const set = (view, ranges) => {
    if (ranges.length || view.state.field(extension).size)
      view.dispatch({ effects: replace.of(Decoration.set(ranges)) });
  };
  return { extension, set };
}

/** Creates a layer that highlights one passage at most. @param {string} name It is the passage's CSS class. */
function passageLayer(name) {
  const [{ extension, set }, mark] = [layer(), Decoration.mark({ class: name })];
  /** @param {EditorView} view @param {number[] | null | undefined} span */
  const show = (view, span) => set(view, span && span[0] < span[1] ? [mark.range(span[0], span[1])] : []);
  return { extension, show };
}

class ContextStart extends WidgetType {
  toDOM() {
    return element("span", { class: "context-start" }, element("span", {}, "The model reads from here"));
  }
}

export const tokenColours = layer();
export const proposedPassage = passageLayer("proposed");
export const heldSelection = passageLayer("held");
const contextStart = layer();
const CONTEXT_START = Decoration.widget({ widget: new ContextStart(), side: 1 });

/** @param {EditorView} view @param {number | null} place */
export const showContextStart = (view, place) =>
  contextStart.set(view, place === null || place > view.state.doc.length ? [] : [CONTEXT_START.range(place)]);

export const decorations = [tokenColours, proposedPassage, heldSelection, contextStart];
