// The welcome screen offers the best model for this machine while no model, or only the default one, is loaded.

import { box, element, fill } from "../core/dom.js";
import { size } from "../core/format.js";
import { coalesce } from "../core/timing.js";
import { button } from "../widgets/buttons.js";
import { quietly } from "../widgets/notices.js";
import { downloadState } from "./download.js";

/** @typedef {{name: string, label: string, about: string, size: number, fit: string, is_here: boolean}} Best */

/** @param {import("../core/session.js").Session} session */
export function modelOffer(session) {
  const { server } = session;
  /** @type {Best | null} */
  let best = null;
  let askedFor = "";
  const words = box("grow");
  const start = button("", () => best && server.ask("model/download_and_load", { name: best.name }), {
    class: "primary",
  });
  const others = button("Other models", () => session.openTab("Model"), { class: "link" });
  const actions = box("row wrap", start, others);
  const download = box("", downloadState(session));
  const node = element(
    "section",
    { id: "offer", class: "card", "aria-label": "The best model for this machine", hidden: true },
    words,
    actions,
    download,
  );

  const draw = () => {
    const model = session.model ?? {};
    node.hidden = !(best && model.wants_offer);
    if (!best) return;
    // The focus moves between the button that starts the download and the one that cancels it.
    const hadFocus = node.contains(document.activeElement);
    const isOwn = Boolean(model.download && best.name.startsWith(`${model.download.name}:`));
    const isRunning = isOwn && !model.download.outcome;
    const hasChanged = actions.hidden !== isRunning;
    [actions.hidden, download.hidden] = [isRunning, !isOwn];
    if (hadFocus && hasChanged) (isRunning ? download : actions).querySelector("button")?.focus();
  };
  const ask = coalesce(async () => {
    best = await server.ask("catalogue/best");
    if (best) {
      fill(
        words,
        element("small", {}, "The best model for this machine"),
        element("b", {}, best.label),
        element("small", {}, `${best.about}. ${size(best.size)}; ${best.fit.replace("Fits", "it fits")}.`),
      );
      fill(start, best.is_here ? "Load it" : "Download and load");
    }
    draw();
  });
  const follow = () => {
    const { wants_offer, download } = session.model ?? {};
    const now = wants_offer ? `offer after ${download?.model ?? "nothing"}` : "";
    if (now && now !== askedFor) quietly(ask);
    askedFor = now;
    draw();
  };
  session.addEventListener("model", follow);
  server.on("online models", () => askedFor && quietly(ask));
  follow();
  return node;
}
