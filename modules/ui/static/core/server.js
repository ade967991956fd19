// Sends commands to the server and dispatches its events.

import { subscribe } from "./relay.js";

const ROOT = new URL("../../", import.meta.url);

export class RequestError extends Error {
  /**
   * @param {string} message
   * @param {number} status It is 0 if the server could not be reached.
   * @param {string} [field]
   */
  constructor(message, status, field) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

/** @param {unknown} error */
export const isOffline = (error) => error instanceof RequestError && error.status === 0;

/** Returns whether a request failed because its target was changed or deleted. @param {unknown} error */
export const isStale = (error) => error instanceof RequestError && error.status === 409;

/** Returns whether a retry is pointless, because the request is invalid, too large or stale. @param {unknown} error */
export const isRefusal = (error) => [400, 409, 413].includes(Object(error).status);

/** @param {string} path @param {Record<string, any>} query */
export const address = (path, query = {}) => `${new URL(path, ROOT)}?${new URLSearchParams(query)}`;

export class Server {
  isOnline = true;
  /** @type {[string[], (event: any) => void][]} */
  #listeners = [];

  constructor() {
    const relay = new URL("relay.js", import.meta.url);
    if ("SharedWorker" in globalThis) {
      new BroadcastChannel(relay.href).onmessage = ({ data }) => this.#dispatch(data);
      this.worker = new SharedWorker(relay, { type: "module" });
    } else subscribe((event) => this.#dispatch(event));
    // A tab that was frozen may have missed events.
    document.addEventListener(
      "visibilitychange",
      () => document.hidden || !this.isOnline || this.#dispatch({ topic: "online" }),
    );
  }

  /**
   * Listens to space-separated topics. The topic "online" means that anything may have changed.
   * @param {string} topics @param {(event: any) => unknown} listener
   */
  on(topics, listener) {
    this.#listeners.push([topics.split(" "), listener]);
  }

  /** @param {{topic: string}} event */
  #dispatch(event) {
    if (event.topic === "offline" || event.topic === "online") this.isOnline = event.topic === "online";
    else if (!this.isOnline && event.topic !== "closing") this.#dispatch({ topic: "online" });
    for (const [topics, listener] of this.#listeners) if (topics.includes(event.topic)) listener(event);
  }

  /** @param {string} path @param {Record<string, any>} fields @param {File} [file] @returns {Promise<any>} */
  async ask(path, fields = {}, file = undefined) {
    const body =
      file ?? JSON.stringify(fields, (_, value) => (typeof value === "string" ? value.toWellFormed() : value));
    const target = file ? address(path, { ...fields, name: file.name }) : new URL(path, ROOT);
    const keepalive = document.hidden && typeof body === "string" && body.length < 10_000; // The tab may be closing.
    const response = await fetch(target, { method: "POST", body, keepalive }).catch(() => null);
    const answer = await response?.json().catch(() => undefined);
    // Without the right key the server is as good as offline: the page keeps what is typed, and tries again later.
    if (!response || response.status === 401 || (answer === undefined && (response.ok || response.status > 500))) {
      this.#dispatch({ topic: "offline" });
      throw new RequestError("Tiller cannot be reached. What you have typed is kept.", 0);
    }
    if (!this.isOnline) this.#dispatch({ topic: "online" });
    if (response.ok) return answer;
    const message = answer?.error?.message ?? `The request failed (${response.status}).`;
    const named = file && !message.includes(file.name) ? `${file.name}: ${message}` : message;
    throw new RequestError(named, response.status, answer?.error?.param);
  }

  /** Fetches a download that is slow to prepare or may fail. A plain link would show neither. @param {string} path */
  async fetchFile(path) {
    const response = await fetch(address(path)).catch(() => null);
    const content = await response?.blob().catch(() => null);
    if (!response || !content)
      throw new RequestError("The file did not arrive. Is Tiller running, and is there room on the disk?", 0);
    if (!response.ok) {
      const answer = await new Response(content).json().catch(() => null);
      throw new RequestError(answer?.error?.message ?? `The request failed (${response.status}).`, response.status);
    }
    const name = response.headers.get("Content-Disposition")?.split("''").at(-1) ?? "";
    return new File([content], decodeURIComponent(name));
  }
}
