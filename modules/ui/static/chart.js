// The candidates after each stage, for one position.

import { $, element, percent, visible } from "./page.js";

function row(candidate, stage, position) {
  const isLowered = stage.lowered.some(({ id }) => id === candidate.id);
  const kinds = [candidate.id === position.written && "written", isLowered && "lowered", !("probability" in candidate) && "removed"];
  return element(
    "li",
    { class: kinds.filter(Boolean).join(" "), style: `--share: ${100 * (candidate.probability ?? 0)}%` },
    element("span", {}, visible(candidate.token)),
    element("span", {}, "probability" in candidate ? `${isLowered ? "↓ " : ""}${percent(candidate.probability)}` : "removed"),
  );
}

function column(stage, before, position) {
  const isIdle = before?.remaining === stage.remaining && JSON.stringify(before.top) === JSON.stringify(stage.top);
  if (isIdle) return null;
  const passage = (repeat) => element("p", { class: "passage" }, "Would repeat: ", element("q", {}, repeat.passage, element("mark", {}, repeat.token)));
  return element(
    "figure",
    {},
    element("figcaption", {}, element("b", {}, stage.stage), element("span", { class: "faint" }, `${stage.remaining.toLocaleString("en")} left`)),
    element("ol", {}, [...stage.top, ...stage.removed].slice(0, 10).map((candidate) => row(candidate, stage, position))),
    stage.repeats.map(passage),
  );
}

export function drawChart(answer, position) {
  $("#chart-caption").replaceChildren("These settings write ", element("q", {}, position.before, element("mark", {}, answer.token)), " here. The token that was written is in bold.");
  const columns = answer.stages.map((stage, place) => column(stage, answer.stages[place - 1], position));
  const idle = answer.stages.filter((_, place) => !columns[place]).map(({ stage }) => stage);
  if (idle.length) $("#chart-caption").append(` No change here from ${idle.join(", ")}.`);
  $("#chart-stages").replaceChildren(...columns.filter(Boolean));
}

export function chartProblem(message) {
  $("#chart-caption").textContent = message;
  $("#chart-stages").replaceChildren();
}
