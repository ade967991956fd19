"""A model hub on loopback, with one repository of two GGUF files that it serves slowly."""

import hashlib
import http.server
import json
import os
import threading
import time
from contextlib import contextmanager, suppress

CONTENT = bytes(range(256)) * 16_000


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if "/a/model" not in self.path:
            is_gated = "gated" in self.path
            self._answer(403 if is_gated else 404, b"", {"X-Error-Code": "GatedRepo" if is_gated else "RepoNotFound"})
        elif self.path.startswith("/api/"):
            lfs = {"size": len(CONTENT), "sha256": hashlib.sha256(CONTENT).hexdigest(), "pointerSize": 1}
            files = [{"rfilename": name, "size": len(CONTENT), "lfs": lfs} for name in ("q4.gguf", "q8.gguf")]
            self._answer(200, json.dumps({"id": "a/model", "sha": "main", "siblings": files}).encode())
        else:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.server.starts.append(start)
            self._answer(206 if start else 200, CONTENT[start:], pause=0 if start else 0.5)

    def _answer(self, status, body, headers=None, pause=0):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            for at in range(0, len(body), 65_536):
                self.wfile.write(body[at : at + 65_536])
                time.sleep(pause)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.starts, hub.environment = [], os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
