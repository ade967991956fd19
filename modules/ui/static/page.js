// What every tab uses: elements, requests, messages and files. Text is only ever set as text.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const button = (label, action, properties = {}) =>
  element("button", { type: "button", onclick: () => attempt(action), ...properties }, label);

export async function mounted(selector) {
  while (!$(selector)) await new Promise((resolve) => setTimeout(resolve, 100));
  return $(selector);
}

// Starts the Gradio event behind one of the unseen buttons.
export const trigger = async (name) => (await mounted(`#trigger-${name}`)).click();

export function notify(text, ...extras) {
  const tray = $("#notices") ?? document.body.appendChild(element("div", { id: "notices", class: "own" }));
  if (tray.lastChild?.firstChild.textContent === text) tray.lastChild.remove();
  const close = button("×", () => notice.remove(), { "aria-label": "Dismiss" });
  const notice = element("div", { role: "alert" }, element("span", {}, text), extras, close);
  tray.append(notice);
  setTimeout(() => notice.remove(), 12000);
  return notice;
}

export async function attempt(action) {
  try {
    return await action();
  } catch (error) {
    notify(error.message);
  }
}

async function request(path, body) {
  const isFile = body instanceof File;
  const text = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const response = await fetch(`/ui/${path}${isFile ? `?name=${encodeURIComponent(body.name)}` : ""}`, {
    method: "POST",
    headers: isFile ? {} : { "Content-Type": "application/json" },
    body: isFile ? body : JSON.stringify(body, text),
  }).catch(() => {
    throw new Error("Tiller cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  const message = problem.error?.message ?? `The request failed (${response.status}).`;
  const named = isFile && !message.includes(body.name) ? `${body.name}: ${message}` : message;
  throw Object.assign(new Error(named), { isStale: response.status === 409, field: problem.error?.param });
}

export const post = async (path, body = {}) => (await request(path, body)).json();

// Hands on what a running generation adds, until it ends or is no longer wanted.
export async function follow(kind, id, isWanted, onAddition) {
  const reader = (await request(`${kind}/follow`, { id })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    if (!isWanted()) return reader.cancel();
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const news of lines.map((line) => JSON.parse(line))) {
      if (news.add) onAddition(news.add);
      if (news.notice) notify(news.notice);
    }
  }
}

// Asks for files and uploads each; one that fails does not stop the others.
export async function upload(path, accept) {
  const picker = element("input", { type: "file", accept, multiple: true });
  await new Promise((resolve) => {
    picker.onchange = picker.oncancel = resolve;
    picker.click();
  });
  const results = [];
  for (const file of picker.files) results.push(await attempt(() => post(path, file)));
  return results.filter(Boolean);
}

export const download = (href, name = "") => element("a", { href, download: name }).click();

export function dialog(title, ...content) {
  const close = button("Close", () => box.close());
  const properties = { class: "own", "aria-label": title, onclose: () => box.remove() };
  const box = element("dialog", properties, element("h2", {}, title), content, element("div", { class: "row" }, close));
  document.body.append(box);
  box.showModal();
  return box;
}

// Runs one call at a time, and afterwards only the newest of those that came meanwhile.
export function latestOnly(action) {
  let running = null;
  let isDue = false;
  return () => {
    isDue = true;
    running ??= (async () => {
      try {
        while (isDue) {
          isDue = false;
          await action();
        }
      } finally {
        running = null;
      }
    })();
    return running;
  };
}

export function debounced(action, milliseconds) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(() => attempt(action), milliseconds);
  };
}

export const visible = (token) => token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
export const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
export const tint = (probability) => `background: hsl(${Math.round(150 * probability)} 75% 50% / 0.26)`;
export const openTab = (name) => [...document.querySelectorAll("[role=tab], .overflow-dropdown button")].find((tab) => tab.textContent.trim() === name).click();

export async function copyCode(_, source) {
  const code = source.nextElementSibling;
  if (navigator.clipboard) await navigator.clipboard.writeText(code.textContent);
  else {
    // There is no clipboard API on plain HTTP to another machine.
    getSelection().selectAllChildren(code);
    document.execCommand("copy");
  }
  source.textContent = "Copied";
  setTimeout(() => (source.textContent = "Copy"), 1500);
}
