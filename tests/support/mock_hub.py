"""A model hub on loopback. Each repository named `model` has GGUF files."""

import hashlib
import http.server
import json
import os
import struct
import threading
from contextlib import contextmanager, suppress

CONTENT = struct.pack("<4sIQQ", b"GGUF", 3, 0, 0) + bytes(range(256)) * 16_000
FILES = ("q4.gguf", "q8.gguf", "big/m-Q4_K_M-00001-of-00002.gguf", "big/m-Q4_K_M-00002-of-00002.gguf", "mmproj-q8.gguf")

CHECKPOINT = ("config.json", "tokenizer.json", "model.safetensors")  # of the owner `whole`


def content_of(path):
    """Each repository's own. huggingface_hub writes 10 MB at a time, so the owner `large` has files of 24 MB."""
    return CONTENT[:-1] * (6 if "/large" in path else 1) + path.removeprefix("/api/models")[1].encode()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        content, commit = content_of(self.path), ("2" if "v2" in self.path or "2222" in self.path else "1") * 40
        digest, hub = hashlib.sha256(content).hexdigest(), self.server
        is_known = "/model" in self.path.removeprefix("/api/models") or "-GGUF" in self.path
        if self.path.startswith("/api/models?"):
            found = [("a/model", "text-generation"), ("a/model-that-draws", "text-to-image")] * (
                "model" in self.path[12:]
            )
            self._answer(200, json.dumps([{"id": n, "pipeline_tag": t, "downloads": 1234} for n, t in found]).encode())
        elif self.path == "/xet-token":
            access = {"X-Xet-Cas-Url": hub.xet_store, "X-Xet-Access-Token": "none", "X-Xet-Token-Expiration": 2**40}
            self._answer(
                200, json.dumps({"casUrl": hub.xet_store, "accessToken": "none", "exp": 2**40}).encode(), access
            )
        elif not is_known:
            is_gated = "gated" in self.path
            self._answer(403 if is_gated else 404, b"", {"X-Error-Code": "GatedRepo" if is_gated else "RepoNotFound"})
        elif self.path.startswith("/api/"):
            lfs = {"size": len(content), "sha256": digest, "pointerSize": 1}
            names = CHECKPOINT if "/whole/" in self.path else hub.files
            files = [{"rfilename": name, "size": len(content), "lfs": lfs} for name in names]
            files += [{"rfilename": "m-F32.gguf", "size": 10**13}] * ("huge" in self.path)
            files = [{"rfilename": name} for name in names] if hub.lists_only_names else files
            self._answer(200, json.dumps({"id": "a/model", "sha": commit, "siblings": files}).encode())
        elif "/resolve/main/" in self.path:  # the branch has moved on since it was listed
            self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif self.command == "HEAD":
            xet = {"X-Xet-Hash": hub.xet_hash, "X-Xet-Refresh-Route": f"{hub.url}/xet-token"} if hub.xet_hash else {}
            self._answer(200, b"", {"Content-Length": len(content), "ETag": digest, "X-Repo-Commit": commit, **xet})
        else:
            hub.starts.append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]))
            self._send_file(content[start:], 206 if start else 200, hub.faults.pop(0) if hub.faults else None)

    do_HEAD = do_GET  # noqa: N815

    def _send_file(self, body, status, fault):
        sent = {None: body, "refuse": body, "damage": body[:-1] + b"?"}.get(fault, body[: len(body) // 2])
        self._answer(403 if fault == "refuse" else status, sent, {"Content-Length": len(body)})
        if fault == "stall":
            with suppress(OSError):
                self.rfile.read(1)  # until the client has gone

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(*faults, lists_only_names=False, files=FILES):
    """Each fault befalls one request for a file: "stall" or "drop" half way, "damage", or "refuse"."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.starts, hub.environment = [], os.environ | {"HF_ENDPOINT": hub.url}
        hub.faults, hub.lists_only_names, hub.files = list(faults), lists_only_names, files
        hub.xet_store = hub.xet_hash = None
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
