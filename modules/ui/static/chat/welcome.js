// The welcome screen of an empty chat, which suggests a few ways to begin.

import { box, element, fill, isShown, whenShown } from "../core/dom.js";
import { modelOffer } from "../model/offer.js";
import { button } from "../widgets/buttons.js";
import { quietly } from "../widgets/notices.js";
import { portrait } from "./characters.js";

const OPENINGS = {
  "Open a story": "Write the first paragraph of a story about a cartographer whose maps come true.",
  "Find an idea": "Give me five premises for a short story set on a night train.",
  "Have something explained": "Explain how tides work, as if to a curious child.",
};

/** @param {import("./tab.js").ChatTab} tab */
export function welcome(tab) {
  const { session } = tab;
  const card = (
    /** @type {string} */ title,
    /** @type {string} */ text,
    /** @type {() => unknown} */ action,
    picture = /** @type {Node | null} */ (null),
  ) => button([picture, box("grow", element("b", {}, title), element("small", {}, text))], action, { class: "card" });
  const suggest = (/** @type {string} */ text) => {
    const { input } = tab.composer;
    input.focus();
    input.setRangeText(text, input.value.length, input.value.length, "end");
    input.dispatchEvent(new Event("input"));
  };
  const characters = box("cards");
  const starters = Object.entries(OPENINGS).map(([title, text]) => card(title, text, () => suggest(text)));
  const node = box(
    "welcome",
    element("h2", {}, "What shall we write?"),
    modelOffer(session),
    box(
      "cards",
      starters,
      card("Write it yourself", "A blank page, where the model goes on from your cursor.", () =>
        session.openTab("Notebook"),
      ),
    ),
    element("h3", {}, "Or talk with someone"),
    characters,
  );
  const draw = async () => {
    /** @type {import("./characters.js").Character[]} */
    const found = await session.server.ask("character/listed");
    fill(
      characters,
      found.slice(0, 4).map((each) => card(each.name, each.about, () => tab.begin(each.id), portrait(each))),
    );
  };
  whenShown(node, () => quietly(draw));
  session.server.on("online character", () => isShown(node) && quietly(draw));
  return node;
}
