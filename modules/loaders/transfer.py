"""Fetches one file from the hub so that it can be stopped and taken up again, which huggingface_hub cannot."""

import hashlib
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status

from modules.errors import LoadError
from modules.loaders.receipts import Receipts


@dataclass(frozen=True)
class RemoteFile:
    repository: str
    revision: str | None
    name: str
    size: int
    sha256: str | None

    @property
    def url(self) -> str:
        return hub.hf_hub_url(self.repository, self.name, revision=self.revision)

    def with_size(self) -> "RemoteFile":
        """Some mirrors list only names. A large file's ETag is its hash."""
        if self.size:
            return self
        known = hub.get_hf_file_metadata(self.url)
        return replace(self, size=known.size or 0, sha256=known.etag if is_sha256(known.etag) else None)


def is_sha256(text: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text or ""))


def fetch(file: RemoteFile, target: Path, receipts: Receipts, model: Path) -> Generator[int, None, None]:
    """Yields how many bytes of this file of `model` are here. Whoever stops early leaves a piece for the next call."""
    part, lock = (target.with_name(f"{target.name}.{suffix}") for suffix in ("part", "lock"))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with WeakFileLock(lock):
            if not target.exists():
                receipts.add_part(part, model)
                yield from _complete(file, part)
                part.replace(target)
                receipts.add(target)
    finally:
        lock.unlink(missing_ok=True)
    if file.size not in (0, target.stat().st_size):
        raise LoadError(f"{target} exists and is another file; move it away first.")
    yield file.size


def _complete(file: RemoteFile, part: Path) -> Iterator[int]:
    have = part.stat().st_size if part.exists() and part.stat().st_size < file.size else 0
    headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with hub.get_session().stream("GET", file.url, headers=headers, follow_redirects=True, timeout=60) as response:
        hf_raise_for_status(response)
        with part.open("ab" if response.status_code == 206 else "wb") as output:
            for chunk in response.iter_bytes():
                output.write(chunk)
                yield output.tell()
    with part.open("rb") as written:
        is_intact = file.sha256 in (None, hashlib.file_digest(written, "sha256").hexdigest())
    if not is_intact or file.size not in (0, part.stat().st_size):
        part.unlink()
        raise LoadError(f"{file.name} arrived damaged; download it again.")
