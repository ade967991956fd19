"""A reverse proxy on loopback, which serves a server under /tiller/ and nothing else."""

import http.client
import http.server
import threading
from contextlib import closing, contextmanager, suppress


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/tiller"):
            self.server.strays.append(self.path)
            return self.send_error(404)
        headers = dict(self.headers) | {
            "Host": f"127.0.0.1:{self.server.target}",
            "X-Forwarded-Host": self.headers["Host"],
        }
        path = self.path.removeprefix("/tiller") if self.server.strips else self.path
        with (
            closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as target,
            suppress(OSError, http.client.HTTPException),
        ):
            target.request(self.command, path, self.rfile.read(int(self.headers.get("Content-Length", 0))), headers)
            response = target.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            read = response.read1 if response.getheader("X-Accel-Buffering") == "no" else response.read  # as nginx does
            while data := read():
                self.wfile.write(data)

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def proxy(target):
    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.target, server.strips, server.strays = target, True, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
