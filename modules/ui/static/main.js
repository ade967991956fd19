// The page's entry point. Gradio calls `mount` for each empty element that a script must fill.

import { ChatTab } from "./chat/tab.js";
import { byId } from "./core/dom.js";
import { stopLeftOverAnimations } from "./core/idle.js";
import { Server } from "./core/server.js";
import { Session } from "./core/session.js";
import { ModelTab } from "./model/tab.js";
import { NotebookTab } from "./notebook/tab.js";
import { GradioControls } from "./sampler/gradio_controls.js";
import { SamplerTab } from "./sampler/tab.js";
import { masthead } from "./widgets/masthead.js";
import { unsavedBanner } from "./widgets/unsaved.js";

const session = new Session(new Server());
export const controls = new GradioControls(session);

/** @type {Map<string, [any, (event: string) => void]>} */
const samplerParts = new Map();

/** Builds the Sampler tab once its three elements exist, in any order. @type {typeof mount} */
function mountSampler(name, ...given) {
  const [options, trigger] = samplerParts.set(name, given).get("sampler") ?? [];
  if (samplerParts.size === 3 && trigger)
    new SamplerTab(byId("sampler"), session, options, controls.connect(options.fields, trigger));
}

/**
 * @param {string} name
 * @param {any} options
 * @param {(event: string) => void} trigger It fires one of the element's Gradio events.
 */
export function mount(name, options, trigger) {
  const root = byId(name);
  if (name === "masthead") {
    masthead(root, session);
    root.append(unsavedBanner(session));
    setTimeout(stopLeftOverAnimations, 500);
  }
  if (name === "chat") new ChatTab(root, session, options);
  if (name === "notebook") new NotebookTab(root, session, options);
  if (name.startsWith("sampler")) mountSampler(name, options, trigger);
  if (name === "model") new ModelTab(root, session);
}
