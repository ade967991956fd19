// Starts the tabs, and lets Gradio's events, plain buttons and the keyboard reach their functions.

import * as chat from "./chat.js";
import * as model from "./model.js";
import * as notebook from "./notebook.js";
import * as page from "./page.js";
import * as sampler from "./sampler.js";

const parts = { chat, model, notebook, page, sampler };

export function run(name, ...values) {
  const [part, action] = name.split(".");
  return page.attempt(() => parts[part][action](...values));
}

document.addEventListener("click", (event) => {
  const source = event.target.closest("[data-do]");
  if (source) run(source.dataset.do, source.dataset.value, source);
});

function shortcut({ key, code, target, shiftKey, ctrlKey, metaKey, altKey, isComposing }) {
  if (isComposing || page.$("dialog")) return null;
  if (key === "Escape") return ["chat", "notebook"].filter((tab) => page.$(`#${tab}-tab.writing`)?.offsetParent).map((tab) => `${tab}.stop`)[0];
  if (key === "Enter" && !shiftKey && target.closest("#message")) return "chat.send";
  if (target.id !== "sheet") return null;
  return key === "Enter" && (ctrlKey || metaKey) ? "notebook.generate" : code === "KeyA" && altKey && !ctrlKey && "notebook.showAlternatives";
}

document.addEventListener(
  "keydown",
  (event) => {
    const action = shortcut(event);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    run(action);
  },
  { capture: true },
);

run("chat.start");
run("notebook.start");
run("model.start", chat.measure);
