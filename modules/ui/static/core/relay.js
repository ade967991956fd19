// Receives the server's events. A browser allows only six connections to a server, so all tabs share one worker.

const IDLE_TIMEOUT = 25_000; // This is longer than two of the server's heartbeat intervals.

/** @param {(event: {topic: string}) => void} onEvent */
export function subscribe(onEvent) {
  /** @type {EventSource} */
  let source;
  let timer = 0;
  const reconnect = (/** @type {number} */ delay) => {
    clearTimeout(timer);
    timer = setTimeout(connect, delay);
  };
  function connect() {
    source?.close();
    source = new EventSource(new URL("../../events", import.meta.url));
    reconnect(IDLE_TIMEOUT);
    source.onmessage = ({ data }) => {
      reconnect(IDLE_TIMEOUT);
      onEvent(JSON.parse(data));
    };
    source.onerror = () => {
      source.close();
      reconnect(1000);
      onEvent({ topic: "offline" });
    };
  }
  connect();
}

if ("SharedWorkerGlobalScope" in globalThis) {
  const channel = new BroadcastChannel(import.meta.url);
  subscribe((event) => channel.postMessage(event));
}
