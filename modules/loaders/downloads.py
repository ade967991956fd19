"""Downloads a model into the models folder, so that it can be cancelled and taken up again.

huggingface_hub's own download can do neither.
"""

import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from modules.errors import LoadError
from modules.loaders import files


@dataclass(frozen=True)
class _File:
    name: str
    size: int
    sha256: str | None


def gguf_choices(repository: str) -> list[str]:
    with files.explaining_hub_errors(repository):
        return files.first_gguf_parts([entry.rfilename for entry in hub.model_info(repository).siblings or []])


class Download:
    """Runs in a thread of its own from the moment it is made."""

    def __init__(self, repository: str, file: str, models_folder: Path) -> None:
        self.repository, self._file, self._models_folder = repository, file, models_folder
        self.done_bytes = self.total_bytes = 0
        self.outcome: str | None = None  # in words, once it has ended
        self.model: str | None = None  # the name to load it by, once it is complete
        self._cancelled = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _run(self) -> None:
        try:
            with files.explaining_hub_errors(self.repository):
                self._fetch_all()
            self.outcome = f"Downloaded {self.model}." if self.model else "Cancelled. Download it again to resume."
        except LoadError as error:
            self.outcome = str(error)

    def _fetch_all(self) -> None:
        info = hub.model_info(self.repository, files_metadata=True)
        known = {
            e.rfilename: _File(e.rfilename, e.size or 0, e.lfs.sha256 if e.lfs else None) for e in info.siblings or []
        }
        names = files.wanted_files(self.repository, list(known), self._file)
        is_gguf = files.is_gguf(names[-1])
        folder = self._models_folder if is_gguf else self._models_folder / self.repository.replace("/", "_")
        folder.mkdir(parents=True, exist_ok=True)
        self.total_bytes = sum(known[name].size for name in names)
        for name in sorted(names, key=lambda name: name == "config.json"):  # with it, a folder counts as a model
            target = folder / PurePosixPath(name.replace("\\", "/")).name
            if not self._fetch(known[name], target, info.sha):
                return
        self.model = target.name if is_gguf else folder.name

    def _fetch(self, file: _File, target: Path, revision: str | None) -> bool:
        earlier = self.done_bytes
        if target.exists():
            if file.size not in (0, target.stat().st_size):
                raise LoadError(f"{target} exists and is another file; move it away first.")
            self.done_bytes += file.size
            return True
        part = target.with_name(f"{target.name}.part")
        have = part.stat().st_size if part.exists() and part.stat().st_size < file.size else 0
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        url = hub.hf_hub_url(self.repository, file.name, revision=revision)
        with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
            hf_raise_for_status(response)
            with part.open("ab" if response.status_code == 206 else "wb") as output:
                for chunk in response.iter_bytes():
                    if self._cancelled.is_set():
                        return False
                    output.write(chunk)
                    self.done_bytes = earlier + output.tell()
        with part.open("rb") as written:
            is_intact = file.sha256 in (None, hashlib.file_digest(written, "sha256").hexdigest())
        if not is_intact or file.size not in (0, part.stat().st_size):
            part.unlink()
            raise LoadError(f"{file.name} arrived damaged; download it again.")
        part.replace(target)
        return True
