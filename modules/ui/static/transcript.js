// Draws a chat's messages. HTML comes only from the server's Markdown renderer.

import { $, button, element, percent, tint } from "./page.js";

function withHtml(node, html) {
  node.innerHTML = html;
  return node;
}

const thinkingBlock = (text, open) => element("details", { class: "thinking", hidden: !text, open }, element("summary", {}, "Thinking"), element("div", {}, text));

function tools(message, actions) {
  const tool = (label, name, ...values) => button(label, () => actions[name](message, ...values));
  const swipe = (mark, label, step) => button(mark, () => actions.swipe(message, step), { "aria-label": label });
  const isReply = message.role === "assistant";
  return element(
    "div",
    { class: "message-tools" },
    message.versions > 1 && [swipe("‹", "Previous version", -1), element("span", {}, `${message.current + 1}/${message.versions}`), swipe("›", "Next version", 1)],
    isReply && [tool("Regenerate", "regenerate"), tool("Continue", "extend")],
    [tool("Edit", "edit"), tool("Branch", "branch"), tool("Delete", "remove")],
    message.has_tokens && tool("Tokens", "showTokens"),
  );
}

function article(message, view, actions) {
  const hasPicture = message.role === "assistant" && view.has_picture;
  const picture = hasPicture && element("img", { src: `/ui/chat/picture?id=${view.setup.character}`, alt: "" });
  const isOnlyThinking = Boolean(message.thinking) && !message.html && view.writing !== message.id;
  const node = element(
    "article",
    { class: `message ${message.role}`, id: `message-${message.id}` },
    element("h3", {}, picture, view.names[message.role]),
    message.is_hidden && element("span", { class: "chip" }, "Hidden from the model"),
    message.attachments.map((name) => element("span", { class: "chip" }, name)),
    thinkingBlock(message.thinking, $(`#message-${message.id} .thinking`)?.open || isOnlyThinking),
    withHtml(element("div", { class: "body" }), message.html),
    tools(message, actions),
  );
  let start;
  node.addEventListener("touchstart", (event) => (start = event.touches[0]), { passive: true });
  node.addEventListener("touchend", ({ changedTouches: [end], target }) => {
    const across = start.clientX - end.clientX;
    const isSwipe = Math.abs(across) > 80 && Math.abs(start.clientY - end.clientY) < 40 && !target.closest("pre, table, textarea");
    if (isSwipe) node.querySelector(`[aria-label^=${across > 0 ? "Next" : "Previous"}]`)?.click();
  });
  return node;
}

const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 60;

export function draw(view, actions, toEnd) {
  const box = $("#transcript");
  const staysAtEnd = toEnd || isAtEnd(box);
  const fromEnd = box.scrollHeight - box.scrollTop;
  const focused = document.activeElement.closest(".message");
  const focusedLabel = document.activeElement.textContent;
  const hadEarlier = box.querySelectorAll(".message").length < view.messages.length - 2;
  const welcome = element("p", { class: "welcome" }, "Say something to begin, or pick a character.");
  box.replaceChildren(
    ...(view.has_earlier ? [button("Show earlier messages", actions.showEarlier, { class: "earlier" })] : []),
    ...(view.messages.length ? view.messages.map((message) => article(message, view, actions)) : [welcome]),
  );
  if (staysAtEnd) box.scrollTop = box.scrollHeight;
  else if (hadEarlier) box.scrollTop = box.scrollHeight - fromEnd;
  const sameButtons = focused ? [...box.querySelectorAll(`#${focused.id} button`)] : [];
  sameButtons.find((each) => each.textContent === focusedLabel)?.focus({ preventScroll: true });
}

// Returns a function that adds to one message and touches no other.
export function growing(id) {
  const box = $("#transcript");
  const node = $(`#message-${id}`);
  if (!node) return () => {};
  const tail = element("div", { class: "tail" });
  const thinking = node.querySelector(".thinking");
  let html = "";
  node.classList.add("writing");
  node.querySelector(".body").replaceChildren(tail);
  thinking.lastChild.textContent = "";
  return ([thought, finished, keep, rest]) => {
    const staysAtEnd = isAtEnd(box);
    if (thought) {
      thinking.hidden = false;
      thinking.lastChild.append(thought);
    }
    tail.insertAdjacentHTML("beforebegin", finished);
    tail.innerHTML = html = html.slice(0, keep) + rest;
    if (staysAtEnd) box.scrollTop = box.scrollHeight;
  };
}

export function editing(message, store, cancel) {
  const input = element("textarea", { "aria-label": "Edited message", rows: 5 }, message.text);
  const row = element("div", { class: "row" }, button("Save edit", () => store(input.value)), button("Cancel", cancel));
  $(`#message-${message.id} .body`).replaceChildren(input, row);
  input.focus();
}

export function showingTokens(message, run, pick) {
  const body = $(`#message-${message.id} .body`);
  if (body.querySelector(".tokens")) return withHtml(body, message.html);
  const chip = ([, text, logprob], index) => button(text, () => pick(index), { style: tint(Math.exp(logprob)), title: percent(Math.exp(logprob)), class: "token" });
  const chips = run.tokens.map((token, index) => [chip(token, index), token[1].endsWith("\n") && element("br")]);
  body.replaceChildren(element("div", { class: "tokens" }, run.lead, chips.flat()));
}

export function markCut(firstKept) {
  $("#transcript .cut")?.remove();
  if (firstKept === null) return;
  const next = firstKept ? ($(`#message-${firstKept}`) ?? $("#transcript .message")) : null;
  const mark = element("p", { class: "cut" }, "Earlier messages no longer fit, so the model does not see them");
  $("#transcript").insertBefore(mark, next);
}
