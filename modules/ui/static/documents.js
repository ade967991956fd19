// The list of chats or of notebooks: search, rename and a delete that can be undone.

import { $, attempt, button, debounced, dialog, element, notify, post } from "./page.js";

export class DocumentList {
  constructor(kind, current, open) {
    Object.assign(this, { kind, current, open });
    const search = debounced(() => this.refresh(), 200);
    document.addEventListener("input", (event) => event.target.matches(`#${kind}-list input`) && search());
  }

  async refresh() {
    const found = await post(`${this.kind}/list`, { text: $(`#${this.kind}-list input`).value });
    const entry = ([id, title]) => element("li", {}, button(title, () => this.open(id), { "aria-current": id === this.current().id && "true" }));
    const entries = found.length ? found.map(entry) : [element("li", { class: "faint" }, "Nothing here.")];
    $(`#${this.kind}-list ul`).replaceChildren(...entries);
  }

  stored() {
    if (!this.current().id) throw new Error(`This ${this.kind} is still empty.`);
    return this.current();
  }

  rename() {
    const { id, title } = this.stored();
    const input = element("input", { value: title, "aria-label": "Title", required: true });
    const store = async () => {
      await post(`${this.kind}/rename`, { id, text: input.value });
      await this.open(id);
    };
    const form = element("form", { method: "dialog", class: "row", onsubmit: () => void attempt(store) }, input, element("button", {}, "Save title"));
    dialog(`Rename ${this.kind}`, form);
    input.select();
  }

  async discard() {
    const { id, title } = this.stored();
    await post(`${this.kind}/delete`, { id });
    await this.open(0);
    const restore = async () => {
      await post(`${this.kind}/restore`, { id });
      notice.remove();
      await this.open(id);
    };
    const notice = notify(`Deleted “${title}”.`, button("Undo delete", restore));
  }
}
