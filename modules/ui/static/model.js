// The model's state: in the masthead always, and in full while the Model tab shows.

import { $, element, mounted, percent, post, trigger } from "./page.js";

let downloaded = null;

function drawDownload(download) {
  const bar = $("#download progress");
  const megabytes = (bytes) => `${Math.round(bytes / 1e6).toLocaleString("en")} MB`;
  bar.hidden = !download || Boolean(download.outcome);
  if (!download) return;
  bar.value = download.done_bytes / (download.total_bytes || 1);
  $("#download span").textContent = download.outcome ?? `${megabytes(download.done_bytes)} of ${megabytes(download.total_bytes)}`;
  if (download.model && download.model !== downloaded) {
    downloaded = download.model;
    trigger("models");
  }
}

function drawStatus(status) {
  const facts = {
    "Tokens a second": status.rate?.toFixed(1),
    "Running / waiting": `${status.running} / ${status.waiting}`,
    "Cache in use": status.cache === null ? null : percent(status.cache),
    "Drafts accepted": status.acceptance === null ? null : percent(status.acceptance),
  };
  $("#status h2").textContent = status.summary;
  $("#status p").textContent = status.how;
  $("#status dl").replaceChildren(...Object.entries(facts).map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value ?? "–"))));
  $("#time-plot").innerHTML = status.plot;
  drawDownload(status.download);
}

export async function start(onReady) {
  const summary = await mounted("#model-summary");
  let state;
  for (let tick = 0; ; tick++) {
    const isShown = Boolean($("#status")?.offsetParent);
    if (!document.hidden && (isShown || state !== "ready" || tick % 10 === 0)) {
      const status = await post("model/status").catch(() => ({ state: "away", summary: "Tiller cannot be reached." }));
      if (summary.textContent !== status.summary) {
        summary.textContent = status.summary;
        if (state && status.state === "ready") trigger("loaded");
      }
      if (status.state === "ready" && state && state !== "ready") onReady();
      summary.dataset.state = state = status.state;
      if (isShown && state !== "away") drawStatus(status);
    }
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
}

export const takeDownloaded = () => downloaded;
