// The Sampler tab. Gradio's controls hold the settings; this reads them when they are needed.

import { chartProblem, drawChart } from "./chart.js";
import { $, attempt, button, debounced, download, element, latestOnly, mounted, notify, openTab, post, trigger, upload } from "./page.js";

let values = {};
let position = null;
let outgoing = null;
let order = [];
let isEdited = false; // until then nothing is stored, so that the settings go on following the model
const readers = [];
const restored = Promise.withResolvers();

async function read() {
  await restored.promise;
  const again = setInterval(() => trigger("settings"), 1000); // Gradio drops a click that comes while it is starting
  return new Promise((resolve) => {
    readers.push(resolve);
    trigger("settings");
  }).finally(() => clearInterval(again));
}

export function receive(current) {
  values = current;
  readers.splice(0).forEach((resolve) => resolve(values));
}

function set(name, value) {
  isEdited = true;
  outgoing = value;
  return trigger(name);
}

function mark(notes) {
  document.querySelectorAll("[data-note]").forEach((node) => node.removeAttribute("data-note"));
  for (const [name, note] of notes) $(`#setting-${name}`)?.setAttribute("data-note", note);
}

async function check(remember) {
  try {
    const result = await post("sampler/check", { values, remember });
    mark(result.ignored.map(({ setting, why }) => [setting, `No effect: ${why}`]));
    drawOrder(result.order);
    return result.fields;
  } catch (error) {
    if (error.field) mark([[error.field, error.message]]);
    throw error;
  }
}

// A wrong value is marked at its control, and reported again when it is about to be used.
const remember = debounced(() => check(isEdited).catch((error) => error.field || notify(error.message)), 300);

const redraw = latestOnly(async () => {
  if (!position || !$("#chart")) return;
  try {
    drawChart(await post("sampler/what-if", { ...position, values }), position);
  } catch (error) {
    chartProblem(error.message);
  }
});

export function changed(name, value) {
  if (!(name in values) || values[name] === value) return;
  values[name] = value;
  isEdited = true;
  redraw();
  remember();
}

export function replaced(current, isChosen = false) {
  receive(current);
  isEdited = isChosen;
  restored.resolve();
  redraw();
  attempt(() => check(isEdited));
}

function move(from, to) {
  if (to < 0 || to >= order.length) return;
  const next = order.toSpliced(from, 1).toSpliced(to, 0, order[from]);
  drawOrder(next);
  $("#order").children[to].querySelectorAll("button")[Number(to > from)].focus();
  return set("sampler_priority", next.map(([name]) => name).join(", "));
}

export function drawOrder(next = order) {
  const box = $("#order");
  const isDrawn = box?.children.length && JSON.stringify(next) === JSON.stringify(order);
  order = next;
  if (!box || isDrawn) return;
  const entry = ([name, isRunning], place) =>
    element(
      "li",
      {
        draggable: "true",
        class: isRunning ? "running" : "faint",
        ondragstart: (event) => event.dataTransfer.setData("application/x-stage", place),
        ondragover: (event) => event.dataTransfer.types.includes("application/x-stage") && event.preventDefault() || undefined,
        ondrop: (event) => void (event.preventDefault(), move(Number(event.dataTransfer.getData("application/x-stage")), place)),
      },
      element("span", {}, name),
      button("↑", () => move(place, place - 1), { "aria-label": `Move ${name} up` }),
      button("↓", () => move(place, place + 1), { "aria-label": `Move ${name} down` }),
    );
  box.replaceChildren(...order.map(entry));
}

// A section's controls exist only once it has been opened.
export const sectionOpened = () => void setTimeout(() => check(false).catch(() => {}), 100);

export async function fields() {
  await read();
  return check(isEdited);
}

export async function inspect(picked) {
  position = picked;
  openTab("Sampler");
  await mounted("#chart");
  await read();
  await redraw();
  $("#chart").scrollIntoView({ block: "nearest" });
}

export async function ban(phrase) {
  const line = phrase.replaceAll("\\", "\\\\").replaceAll("\n", "\\n");
  await read();
  values.banned_strings = [values.banned_strings, line].filter(Boolean).join("\n");
  await set("banned_strings", values.banned_strings);
  remember();
}

export async function savePreset(name) {
  await post("sampler/save", { values: await read(), name });
  await set("preset", name.trim());
  notify(`Saved the preset “${name.trim()}”.`);
}

export async function importPresets() {
  const imported = await upload("sampler/import", ".yaml,.yml,.json");
  imported.flatMap(({ warnings }) => warnings).forEach((warning) => notify(warning));
  if (imported.length) await set("preset", imported.at(-1).name);
}

export async function exportPreset(name) {
  const text = await post("sampler/export", { values: await read() });
  download(URL.createObjectURL(new Blob([text], { type: "application/yaml" })), `${name.trim() || "preset"}.yaml`);
}

export async function drawGraph(prompt, tokens) {
  $("#graph").textContent = "Decoding…";
  try {
    $("#graph").innerHTML = await post("sampler/graph", { prompt, tokens });
  } catch (error) {
    $("#graph").textContent = error.message;
  }
}

export const presetChosen = (current) => replaced(current, true);
export const takeValue = () => outgoing;
