// Receives the server's events. A browser allows only six connections to a server, so all tabs share one worker.

const SILENCE = 25_000; // This is longer than two of the server's heartbeat intervals.

/** @param {(event: {topic: string}) => void} pass */
export function follow(pass) {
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
    reconnect(SILENCE);
    source.onmessage = ({ data }) => {
      reconnect(SILENCE);
      pass(JSON.parse(data));
    };
    source.onerror = () => {
      source.close();
      reconnect(1000);
      pass({ topic: "offline" });
    };
  }
  connect();
}

if ("SharedWorkerGlobalScope" in globalThis) {
  const channel = new BroadcastChannel(import.meta.url);
  follow((event) => channel.postMessage(event));
}
