"""A stand-in on loopback for the index of ready-made llama.cpp. It serves the installed package as a wheel."""

import importlib.metadata
import os
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


def _repack(folder):
    package = importlib.metadata.distribution("llama-cpp-python")
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / f"llama_cpp_python-{package.version}-py3-none-any.whl", "w") as wheel:
        for file in package.files:
            if file.parts[0].startswith("llama_cpp") and file.suffix != ".pyc" and file.name != "direct_url.json":
                wheel.write(file.locate(), str(file))


@contextmanager
def wheel_index(folder, *builds):
    """Gives its address, and a list of the paths that it is asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    for build in builds:
        _repack(folder / build / "llama-cpp-python")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def offline_variables(index, programs):
    """For a process that finds no package but at the index, and no program but in the folder `programs`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_", "CXX", "CUDA_"))}
    offline = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "UV_OFFLINE": "1"}
    return kept | offline | {"TILLER_LLAMA_INDEX": index, "PATH": str(programs), "NO_PROXY": "127.0.0.1"}


def borrow_packages(packages, folder):
    """Lends all installed packages but llama.cpp to another environment, which spares installing torch again."""
    folder.mkdir()
    for path in importlib.metadata.distribution("numpy").locate_file("").iterdir():
        if not path.name.startswith("llama_cpp"):
            (folder / path.name).symlink_to(path)
    (packages / "borrowed.pth").write_text(str(folder))
