"""Downloads a model into the models folder, in the background."""

import contextlib
import threading
from pathlib import Path, PurePosixPath

from modules.errors import LoadError
from modules.loaders.disk_space import remove_abandoned_downloads
from modules.loaders.hub import HubName, explaining_hub_errors, remote_files
from modules.loaders.layout import is_gguf
from modules.loaders.receipts import Receipts
from modules.loaders.transfer import fetch


class Download:
    """Runs in a thread of its own from the moment it is made."""

    def __init__(self, name: HubName, models_folder: Path) -> None:
        self.name, self._models_folder = name, models_folder
        self.done_bytes = self.total_bytes = 0
        self.outcome: str | None = None  # in words, once it has ended
        self.model: str | None = None  # the name to load it by, once it is complete
        self.folder: Path | None = None  # that it writes into, once that is known
        self._cancelled = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _run(self) -> None:
        try:
            with explaining_hub_errors(self.name.repository):
                self._fetch_all()
            self.outcome = f"Downloaded {self.model}." if self.model else "Cancelled. Download it again to resume."
        except LoadError as error:
            self.outcome = str(error)

    def _fetch_all(self) -> None:
        known, revision = remote_files(self.name), self.name.revision
        names = self.name.wanted_files(list(known))
        known = {name: known[name].with_size() for name in names}
        stem = self.name.repository + ("" if revision in (None, "main") else f"@{revision}".replace("/", "_"))
        folder = stem if is_gguf(names[-1]) else stem.replace("/", "_")
        self.folder = self._models_folder / folder
        self.total_bytes = sum(known[name].size for name in names)
        model = _inside(folder, names[-1]) if is_gguf(names[-1]) else folder
        receipts = Receipts(self._models_folder, self.folder)
        for name in sorted(names, key=lambda name: name == "config.json"):  # with it, a folder counts as a model
            target, earlier = self._models_folder / _inside(folder, name), self.done_bytes
            with contextlib.closing(fetch(known[name], target, receipts, self._models_folder / model)) as progress:
                for done in progress:
                    if self._cancelled.is_set():
                        return
                    self.done_bytes = earlier + done
        remove_abandoned_downloads(self._models_folder)
        self.model = model


def _inside(folder: str, name: str) -> str:
    """Where a repository's file goes. No name can lead out of the folder."""
    steps = [step for step in PurePosixPath(name.replace("\\", "/")).parts if step.strip("/") not in ("", "..")]
    return str(PurePosixPath(folder, *steps))
