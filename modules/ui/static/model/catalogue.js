// Finding and downloading models.

import { box, element, fill } from "../core/dom.js";
import { count, shortName, size } from "../core/format.js";
import { Problem } from "../core/server.js";
import { button } from "../widgets/buttons.js";

/** @typedef {{name: string, size: number, fit: string, label?: string, about?: string}} Offer */

/** @param {import("../core/session.js").Session} session */
export function catalogue(session) {
  const { server } = session;
  const words = element("input", {
    type: "search",
    "aria-label": "Search Hugging Face",
    placeholder: "Search Hugging Face, or paste a name",
  });
  const [title, found, note] = [
    element("h3", { tabindex: -1 }),
    element("ul", { id: "found", class: "rows" }),
    element("p", { role: "status" }),
  ];
  let turn = 0;

  /** @param {string} heading @param {Promise<any[]>} asking @param {(each: any) => HTMLElement} row */
  async function show(heading, asking, row) {
    const own = ++turn;
    if (found.contains(document.activeElement)) title.focus();
    fill(title, heading);
    fill(note, "Looking…");
    fill(found);
    try {
      const results = await asking;
      if (own !== turn) return;
      fill(found, results.map(row));
      fill(note, !results.length && "Nothing found.");
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      if (own === turn) fill(note, error.message);
    }
  }

  const offer = (
    /** @type {Offer} */ { name, label = shortName(name).replace("-GGUF:", " "), about, fit, size: bytes },
  ) => {
    const start = button("Download", () => server.ask("model/download", { name }), {
      "aria-label": `Download ${label}`,
    });
    const verdict = element("span", { class: fit.startsWith("Fits") ? "chip" : "chip warning" }, fit);
    return element(
      "li",
      {},
      box("grow", label, element("small", {}, about ?? shortName(name))),
      element("span", {}, size(bytes)),
      verdict,
      start,
    );
  };
  const repository = (/** @type {{name: string, downloads: number | null}} */ { name, downloads }) => {
    const open = () => show(name, server.ask("catalogue/downloads_of", { name }), offer);
    return element(
      "li",
      {},
      button(name, open, { class: "link grow" }),
      downloads !== null && element("small", {}, `${count(downloads)} downloads`),
    );
  };
  const search = () => {
    if (words.value.trim())
      show(`Found for “${words.value.trim()}”`, server.ask("catalogue/search", { words: words.value }), repository);
    else show("Suggested for this machine", server.ask("catalogue/suggestions"), offer);
  };
  const form = element("form", { class: "row" }, words, element("button", {}, "Search"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    search();
  });
  words.addEventListener("input", () => words.value || search());
  search();

  const [bar, progress] = [
    element("progress", { "aria-label": "Download progress" }),
    element("span", { class: "grow", role: "status" }),
  ];
  const cancel = button("Cancel download", () => server.ask("model/cancel_download"));
  const download = element("div", { id: "download", class: "model-state" }, progress, bar, cancel);
  const drawDownload = () => {
    const { name, outcome, done_bytes, total_bytes } = session.model?.download ?? {};
    [download.hidden, bar.hidden, cancel.hidden] = [!name, Boolean(outcome), Boolean(outcome)];
    bar.value = done_bytes / total_bytes || 0;
    fill(progress, outcome ?? `${name}: ${size(done_bytes)} of ${size(total_bytes)}`);
  };
  session.addEventListener("model", drawDownload);
  drawDownload();
  return element(
    "section",
    { class: "card stack" },
    element("h2", {}, "Get a model"),
    form,
    download,
    title,
    found,
    note,
  );
}
