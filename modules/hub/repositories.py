"""Models on the Hugging Face hub, and in its cache on this machine."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import XetFileData, validate_repo_id

from modules.errors import LoadError, suggestion
from modules.models.model_files import (
    gguf_models,
    gguf_parts,
    is_encoder,
    is_gguf,
    only_gguf,
    projector_for,
    weight_files,
)

_SMALL_FILES = (".json", ".txt", ".model", ".spm", ".jinja", ".py", ".tiktoken")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "spiece.model", "adapter_config.json")
# Numbered folders hold sentence-transformers' modules.
_DEEPER = re.compile(r"additional_chat_templates/|\d+_[A-Za-z]+/")
_MAY_BE_A_DRAFT = re.compile(r"(?<![a-z])(mtp|draft|dspark|assistant)(?![a-z])", re.IGNORECASE)
_SITE = r"(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)"
_REPOSITORY = r"(?P<repository>[^/@:?]+(?:/[^/@:?]+)?)"
_ADDRESS = rf"{_SITE}{_REPOSITORY}/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?]+)(?:/(?P<file>[^?]*))?(?:\?.*)?"
_NAME = (
    rf"{_SITE}?{_REPOSITORY}(?:@(?P<revision>refs/pr/\d+|[^/:]+))?(?::(?P<quantisation>[\w.-]+))?"
    r"(?:/(?P<file>[^?]*))?(?:\?.*)?"
)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None = None
    file: str = ""
    quantisation: str = ""

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        """Parses `owner/repository[@revision][:quantisation][/file.gguf]`, or the URL of a page or a file."""
        address = re.fullmatch(_ADDRESS, text.strip())
        found = address or re.fullmatch(_NAME, text.strip())
        if found is None:
            return None
        name = cls(**{key: unquote(value) for key, value in found.groupdict().items() if value})
        try:
            validate_repo_id(name.repository)
        except hub_errors.HFValidationError:
            return None
        if is_gguf(name.file) or not (name.file or (is_gguf(name.repository) and "/" not in name.repository)):
            return name
        return cls(name.repository, name.revision) if address else None

    def ggufs_among(self, files: list[str]) -> list[str]:
        """Returns the GGUF files that this name may mean. Q4_K matches neither Q4_K_M nor IQ4_K."""
        if self.file:
            return [self.file] if self.file in files else []
        wanted = re.compile(rf"(?<![a-z0-9_]){re.escape(self.quantisation)}(?![a-z0-9_])", re.IGNORECASE)
        loosely = re.compile(rf"_{re.escape(self.quantisation)}(?![a-z0-9_])", re.IGNORECASE)
        models = gguf_models(files)
        if not self.quantisation:
            return models
        matching = (name for name in models if wanted.search(name) or loosely.search(name))
        return sorted(matching, key=lambda name: (bool(_MAY_BE_A_DRAFT.search(name)), len(name)))[:1]

    def wanted_files(self, files: list[str]) -> list[str]:
        """Returns the files to download. Those that mark a model as complete come last, so an interruption shows."""
        top = [name for name in files if "/" not in name]
        weights = [name for name in top if name.endswith(".safetensors") and not name.startswith("consolidated")]
        weights = weights or [name for name in top if name.endswith(".bin") and "model" in name]
        if weights and not (self.file or self.quantisation):
            return [name for name in top if name.endswith(_SMALL_FILES)] + list(filter(_DEEPER.match, files)) + weights
        if not (choices := self.ggufs_among(files)):
            ggufs, missing = gguf_models(files), self.file or self.quantisation or "weights that Tiller can load"
            hint = suggestion(self.file, ggufs) or (f"; it has {', '.join(ggufs)}" if ggufs else "")
            raise LoadError(f"{self.repository} has no {missing}{hint}.")
        return gguf_files(self.file or only_gguf(choices, self.repository), files)

    def model_in(self, folder: Path) -> Path | None:
        """Returns the model's path if it is complete in this copy of the repository."""
        weights = [] if self.file or self.quantisation else weight_files(folder)
        has_config = any((folder / marker).is_file() for marker in ("config.json", "adapter_config.json"))
        has_tokenizer = any((folder / file).is_file() for file in _TOKENIZER_FILES)
        if weights and has_config and has_tokenizer and all(map(Path.is_file, weights)):
            return folder
        choices = self.ggufs_among([path.relative_to(folder).as_posix() for path in folder.rglob("*")])
        is_whole = len(choices) == 1 and all(map(Path.is_file, weight_files(folder / choices[0])))
        return folder / choices[0] if is_whole else None


@dataclass(frozen=True)
class RemoteFile:
    repository: str
    commit: str
    name: str
    size: int  # Some mirrors list only names, and then this is 0 until the file is described.
    sha256: str | None
    etag: str = ""
    xet: XetFileData | None = None

    @property
    def url(self) -> str:
        return hub.hf_hub_url(self.repository, self.name, revision=self.commit)

    def described(self) -> "RemoteFile":
        """Asks the hub for what its listing leaves out. A large file's ETag is its hash."""
        known = hub.get_hf_file_metadata(self.url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True)
        etag = known.etag or ""
        sha256 = self.sha256 if self.size else etag if re.fullmatch("[0-9a-f]{64}", etag) else None
        return replace(self, size=self.size or known.size or 0, sha256=sha256, etag=etag, xet=known.xet_file_data)


def gguf_files(model: str, files: Iterable[str]) -> list[str]:
    """Returns all the files to download for a GGUF model, with its first part last."""
    projector = projector_for(model, (name for name in files if Path(name).parent == Path(model).parent))
    return [*filter(None, [projector]), *gguf_parts(model)[::-1]]


@contextmanager
def explaining_hub_errors(repository: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise LoadError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run `hf auth login`."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise LoadError(f"{repository} has no such branch, tag or commit.") from None
    except hub_errors.RepositoryNotFoundError:
        raise LoadError(
            f"There is no folder, file or Hugging Face model named {repository}{hint}. "
            "If it is private, run `hf auth login`."
        ) from None
    except LoadError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        advice = "Check the connection and try again; a download goes on from where it stopped."
        raise LoadError(
            f"{repository} is not on this machine{hint} and could not be downloaded ({reason}). {advice}"
        ) from None


def remote_files(name: HubName) -> dict[str, RemoteFile]:
    """Lists the repository's files at one commit, so that they match even if the branch moves during the download."""
    info = hub.model_info(name.repository, revision=name.revision, files_metadata=True)
    if not re.fullmatch("[0-9a-f]+", commit := info.sha or ""):
        raise LoadError(f"The hub names no commit of {name.repository}.")
    return {
        entry.rfilename: RemoteFile(
            name.repository, commit, entry.rfilename, entry.size or 0, entry.lfs.sha256 if entry.lfs else None
        )
        for entry in info.siblings or []
    }


def cached(name: HubName) -> Path | None:
    """Returns the model's path if it is complete in the cache."""
    return name.model_in(folder) if (folder := snapshot_folder(name)) else None


def downloaded_models() -> list[str]:
    """Returns the complete models in the cache, under the names that `locate` takes."""
    try:
        repositories = [entry for entry in hub.scan_cache_dir().repos if entry.repo_type == "model"]
    except hub_errors.CacheNotFound:
        return []
    names = []
    for entry in repositories:
        for revision in entry.revisions:
            branch = None if "main" in revision.refs else min(revision.refs, default=revision.commit_hash)
            stem = entry.repo_id + (f"@{branch}" if branch else "")
            paths = [file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files]
            names += [f"{stem}/{path}" for path in gguf_models(paths)]
            is_whole = cached(HubName(entry.repo_id, branch)) == revision.snapshot_path
            names += [stem] if is_whole and not is_encoder(revision.snapshot_path) else []
    return sorted(set(names))


def cache_folder() -> Path:
    return Path(hub.constants.HF_HUB_CACHE).resolve()


def storage_folder(name: HubName) -> Path:
    return cache_folder() / repo_folder_name(repo_id=name.repository, repo_type="model")


def _reference(name: HubName) -> Path:
    return storage_folder(name) / "refs" / (name.revision or "main")


def write_ref(name: HubName, commit: str) -> None:
    """Writes the cache's ref file, so that a branch or a tag resolves to its snapshot without the network."""
    if commit != name.revision:
        _reference(name).parent.mkdir(parents=True, exist_ok=True)
        _reference(name).write_text(commit, encoding="utf-8")


def snapshot_folder(name: HubName) -> Path | None:
    reference = _reference(name)
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else name.revision
    return folder if commit and (folder := storage_folder(name) / "snapshots" / commit).is_dir() else None
