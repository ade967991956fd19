// A model download's progress bar and its Cancel button.

import { element, fill } from "../core/dom.js";
import { size } from "../core/format.js";
import { button } from "../widgets/buttons.js";

/** @param {import("../core/session.js").Session} session @param {import("../core/dom.js").Properties} properties */
export function downloadState(session, properties = {}) {
  const bar = element("progress", { "aria-label": "Download progress" });
  const words = element("span", { class: "grow", role: "status" });
  const cancel = button("Cancel download", () => session.server.ask("model/cancel_download"));
  const node = element("div", { class: "model-state download", ...properties }, words, cancel, bar);
  const draw = () => {
    const { name, outcome, done_bytes, total_bytes } = session.model?.download ?? {};
    [node.hidden, bar.hidden, cancel.hidden] = [!name, Boolean(outcome), Boolean(outcome)];
    if (total_bytes) bar.value = done_bytes / total_bytes;
    else bar.removeAttribute("value");
    const amount = total_bytes ? `${size(done_bytes)} of ${size(total_bytes)}` : "starting…";
    fill(words, outcome ?? `${name}: ${amount}`);
  };
  session.addEventListener("model", draw);
  draw();
  return node;
}
