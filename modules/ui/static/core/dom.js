// Helpers that create and update elements. Strings always become text nodes, never HTML.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, any>} Properties Names such as `onclick` are listeners, and the rest are attributes. */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Properties} properties
 * @param {...(Child | Child[])} children
 */
export function element(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name.startsWith("aria-") && value === false) node.setAttribute(name, "false");
    else if (value !== false && value != null)
      node.setAttribute(name, value === true && !name.includes("-") ? "" : value);
  }
  fill(node, ...children);
  return node;
}

/** @param {Element} node @param {...(Child | Child[])} children */
export function fill(node, ...children) {
  const present = children.flat().filter((child) => child || child === 0);
  node.replaceChildren(...present.map((child) => (child instanceof Node ? child : String(child))));
}

/** @param {string} name This is the `class` attribute. @param {...(Child | Child[])} children */
export const box = (name, ...children) => element("div", { class: name }, ...children);

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {Element} within @param {string} selector */
export const all = (within, selector) => /** @type {HTMLElement[]} */ ([...within.querySelectorAll(selector)]);

/** Wraps a control with a label above it and optional help below. @param {string} text @param {HTMLElement} control */
export function labelled(text, control, help = "") {
  control.id ||= `field-${Math.random().toString(36).slice(2)}`;
  if (help) control.setAttribute("aria-describedby", `${control.id}-help`);
  const hint = help && element("small", { id: `${control.id}-help` }, help);
  return box("field", element("label", { for: control.id }, text), control, hint);
}

/** @param {HTMLSelectElement} menu @param {string[]} names @param {string} chosen */
export function setOptions(menu, names, chosen = menu.value) {
  if (JSON.stringify([...menu.options].map(({ value }) => value)) !== JSON.stringify(names)) {
    fill(menu, ...names.map((name) => element("option", { value: name }, name)));
  }
  menu.value = names.includes(chosen) ? chosen : (names[0] ?? "");
}

/** Redraws only the children that have changed, and keeps the focus where it was. */
export class KeyedList {
  /** @type {Map<string | number, {signature: string, node: HTMLElement}>} */
  #drawn = new Map();

  /** @param {HTMLElement} parent */
  constructor(parent) {
    this.parent = parent;
  }

  /** @param {[key: string | number, look: unknown, build: () => HTMLElement][]} wanted */
  draw(wanted) {
    const [focused, before] = [document.activeElement, this.#drawn];
    const holder = [...before].find(([, { node }]) => node.contains(focused))?.[0];
    this.#drawn = new Map();
    for (const [key, state, build] of wanted) {
      const [old, signature] = [before.get(key), JSON.stringify(state)];
      this.#drawn.set(key, old?.signature === signature ? old : { signature, node: build() });
    }
    arrange(
      this.parent,
      [...this.#drawn.values()].map(({ node }) => node),
    );
    if (holder === undefined || !focused || focused.isConnected) return;
    const name = (/** @type {Element} */ each) => each.getAttribute("aria-label") ?? each.textContent;
    // If the row is gone, another row's button of the same name must not get the focus: it may be a Delete.
    const row = this.#drawn.get(holder)?.node;
    const candidates = all(row ?? this.parent, "button:enabled");
    const twin = row && candidates.find((each) => name(each) === name(focused));
    const fallback = /** @type {HTMLElement | null} */ (this.parent.closest("[tabindex]"));
    (twin ?? fallback ?? candidates[0])?.focus({
      preventScroll: true,
    });
  }
}

/**
 * Works like `replaceChildren`, but does not touch nodes that are already in place.
 * @param {Element} parent @param {Element[]} nodes
 */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * Calls `action` whenever a node becomes visible. Gradio sends no event when it shows a tab.
 * @param {HTMLElement} node @param {() => unknown} action
 */
export function whenShown(node, action) {
  let wasShown = false;
  new ResizeObserver(() => {
    if (!wasShown && isShown(node)) action();
    wasShown = isShown(node);
  }).observe(node);
}

/** @param {HTMLElement} node */
export const isShown = (node) => node.getClientRects().length > 0;

/**
 * Focuses an input unless the user has begun to type elsewhere, and returns whether it moved the focus.
 * @param {HTMLElement} input @param {FocusOptions} [options]
 */
export function offerFocus(input, options) {
  const isFree = !document.activeElement?.matches("input, textarea, select, [contenteditable]");
  if (isFree) input.focus(options);
  return isFree;
}

/** @param {string} href */
export const download = (href, name = "") => element("a", { href, download: name }).click();

/** @param {string} accept @returns {Promise<File[]>} */
export function pickFiles(accept, multiple = true) {
  const picker = element("input", { type: "file", accept, multiple });
  return new Promise((resolve) => {
    picker.onchange = picker.oncancel = () => resolve([...(picker.files ?? [])]);
    picker.click();
  });
}

/** @param {string} text */
export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers offer the clipboard API only over HTTPS or on localhost.
  const holder = document.body.appendChild(element("textarea", {}, text));
  holder.select();
  document.execCommand("copy");
  holder.remove();
}
