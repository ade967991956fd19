"""A model hub on loopback. Each repository named `model` has GGUF files, which it serves slowly at first."""

import hashlib
import http.server
import json
import os
import struct
import threading
import time
from contextlib import contextmanager, suppress

CONTENT = struct.pack("<4sIQQ", b"GGUF", 3, 0, 0) + bytes(range(256)) * 16_000
FILES = ("q4.gguf", "q8.gguf", "big/m-Q4_K_M-00001-of-00002.gguf", "big/m-Q4_K_M-00002-of-00002.gguf", "mmproj-q8.gguf")

CHECKPOINT = ("config.json", "tokenizer.json", "model.safetensors")  # of the owner `whole`


def content_of(path):
    """Each repository's own, at one size."""
    return CONTENT[:-1] + path.removeprefix("/api/models")[1].encode()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        content, commit = content_of(self.path), ("2" if "v2" in self.path or "2222" in self.path else "1") * 40
        digest = hashlib.sha256(content).hexdigest()
        if self.path.startswith("/api/models?"):
            found = [("a/model", "text-generation"), ("a/model-that-draws", "text-to-image")] * (
                "model" in self.path[12:]
            )
            self._answer(200, json.dumps([{"id": n, "pipeline_tag": t, "downloads": 1234} for n, t in found]).encode())
        elif "/model" not in self.path.removeprefix("/api/models"):
            is_gated = "gated" in self.path
            self._answer(403 if is_gated else 404, b"", {"X-Error-Code": "GatedRepo" if is_gated else "RepoNotFound"})
        elif self.path.startswith("/api/"):
            lfs = {"size": len(content), "sha256": digest, "pointerSize": 1}
            names = CHECKPOINT if "/whole/" in self.path else FILES
            files = [{"rfilename": name, "size": len(content), "lfs": lfs} for name in names]
            files += [{"rfilename": "m-F32.gguf", "size": 10**13}] * ("huge" in self.path)
            files = [{"rfilename": name} for name in FILES] if self.server.lists_only_names else files
            self._answer(200, json.dumps({"id": "a/model", "sha": commit, "siblings": files}).encode())
        elif "/resolve/main/" in self.path:  # the branch has moved on since it was listed
            self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif self.command == "HEAD":
            self._answer(200, b"", {"Content-Length": len(content), "ETag": digest, "X-Repo-Commit": commit})
        else:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.server.starts.append(start)
            self._answer(206 if start else 200, content[start:], pause=0.5 * (len(self.server.starts) == 1))

    do_HEAD = do_GET  # noqa: N815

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
def mock_hub(lists_only_names=False):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.starts, hub.environment = [], os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        hub.lists_only_names = lists_only_names
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
