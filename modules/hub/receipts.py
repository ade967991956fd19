"""Notes which files Tiller has downloaded, because it may delete no others.

Each repository's folder, in the models folder or in the Hugging Face cache, has a hidden file with a line of JSON for
each download. Lines are only ever appended, so several processes can write there at once.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILE_NAME = ".tiller-downloads"
FORMAT_VERSION = 1


def _identity(file: Path) -> list[int]:
    """Returns the file's size and modification time. Once these change, Tiller no longer treats the file as its own."""
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


class Receipts:
    def __init__(self, root: Path, folder: Path) -> None:
        """`folder` is the repository's. Paths are noted from `root`, so a copy under another name has no receipts."""
        self.root, self.folder, self._path = root, folder, folder / FILE_NAME

    @classmethod
    def all_in(cls, root: Path) -> list["Receipts"]:
        return [cls(root, path.parent) for depth in ("*", "*/*") for path in root.glob(f"{depth}/{FILE_NAME}")]

    @classmethod
    def around(cls, root: Path, model: Path) -> "Receipts | None":
        """Returns the receipts of the repository that contains the model."""
        folders = (folder for folder in (model, *model.parents) if folder.is_relative_to(root) and folder != root)
        return next((cls(root, folder) for folder in folders if (folder / FILE_NAME).is_file()), None)

    def add(self, file: Path) -> None:
        self._append({"file": self._name(file), "identity": _identity(file)})

    def add_part(self, part: Path, model: Path) -> None:
        """Records that `part` is about to be written for the download of `model`."""
        self._append({"part": self._name(part), "model": self._name(model)})

    def files(self) -> set[Path]:
        """Returns the downloaded files that are still as Tiller left them."""
        found = set()
        for line in self._lines():
            with contextlib.suppress(OSError, KeyError):
                if self._is_inside(file := self.root / line["file"]) and _identity(file) == line["identity"]:
                    found.add(file)
        return found

    def parts(self) -> dict[Path, Path]:
        """Maps each unfinished file to the model that it is for."""
        noted = {self.root / line["part"]: self.root / line["model"] for line in self._lines() if "part" in line}
        return {part: model for part, model in noted.items() if self._is_inside(part) and part.is_file()}

    def remove_if_empty(self) -> None:
        if not self.files() and not self.parts():
            self._path.unlink(missing_ok=True)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _is_inside(self, file: Path) -> bool:
        """Returns whether the file is in the repository's folder, with no linked folder on the way from the root."""
        if not file.is_relative_to(self.folder):
            return False
        return Path(os.path.realpath(file.parent)) == self.root.resolve() / file.parent.relative_to(self.root)

    def _append(self, line: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            # The line break comes first, so that a line that a full disk cut off does not spoil the next.
            file.write("\n" + json.dumps({"version": FORMAT_VERSION, **line}))

    def _lines(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(OSError):
            for text in self._path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if (line := json.loads(text))["version"] == FORMAT_VERSION:
                        yield line
