"""Models on the Hugging Face hub, and in its cache on this machine."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import tqdm, validate_repo_id

from modules import progress
from modules.errors import LoadError, suggestion
from modules.loaders.disk_space import remove_abandoned_downloads
from modules.loaders.layout import gguf_models, gguf_parts, is_encoder, is_gguf, only_gguf, projector_for, weight_files
from modules.loaders.receipts import Receipts
from modules.loaders.transfer import RemoteFile, fetch, is_sha256

logger = logging.getLogger(__name__)

_SMALL_FILES = (".json", ".txt", ".model", ".spm", ".jinja", ".py", ".tiktoken")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "spiece.model", "adapter_config.json")
_DEEPER = re.compile(r"additional_chat_templates/|\d+_[A-Za-z]+/")  # the latter are sentence-transformers' modules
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
        """From `owner/repository[@revision][:quantisation][/file.gguf]`, or the address of a page or a file."""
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
        """Those that it may mean. Q4_K means neither Q4_K_M nor IQ4_K."""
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
        """What marks a model as complete comes last, so that an interrupted download is noticed."""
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


def gguf_files(model: str, files: Iterable[str]) -> list[str]:
    """All that is downloaded for it, with its first part last."""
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
        reason = " ".join(str(error).split())[:300]
        raise LoadError(f"{repository} is not on this machine{hint} and could not be downloaded: {reason}") from None


def remote_files(name: HubName) -> dict[str, RemoteFile]:
    info = hub.model_info(name.repository, revision=name.revision, files_metadata=True)
    return {
        entry.rfilename: RemoteFile(
            name.repository, info.sha, entry.rfilename, entry.size or 0, entry.lfs.sha256 if entry.lfs else None
        )
        for entry in info.siblings or []
    }


def cached(name: HubName) -> Path | None:
    """The model, if all of it is in the cache."""
    folder = _snapshot(name)
    if folder is None:
        return None
    weights = [] if name.file or name.quantisation else weight_files(folder)
    has_config = any((folder / marker).is_file() for marker in ("config.json", "adapter_config.json"))
    has_tokenizer = any((folder / file).is_file() for file in _TOKENIZER_FILES)
    if weights and has_config and has_tokenizer and all(map(Path.is_file, weights)):
        return folder
    choices = name.ggufs_among([path.relative_to(folder).as_posix() for path in folder.rglob("*")])
    is_whole = len(choices) == 1 and all(map(Path.is_file, weight_files(folder / choices[0])))
    return folder / choices[0] if is_whole else None


def download(name: HubName, hint: str) -> Path:
    """Into the cache. The library starts an interrupted file again, so large ones are fetched here, for it to find."""
    with explaining_hub_errors(name.repository, hint):
        files, paths = remote_files(name), []
        logger.info("Fetching %s", name.repository)
        names, receipts = name.wanted_files(list(files)), Receipts(cache_folder(), _storage(name))
        snapshot = receipts.folder / "snapshots" / str(files[names[-1]].revision)
        model = snapshot / names[-1] if is_gguf(names[-1]) else snapshot
        for wanted in names:
            file = files[wanted].with_size()
            is_here = isinstance(hub.try_to_load_from_cache(name.repository, wanted, revision=file.revision), str)
            if file.sha256 and is_sha256(file.sha256) and not is_here:
                with tqdm(desc=wanted, total=file.size, unit="B", unit_scale=True) as bar:
                    for done in fetch(file, receipts.folder / "blobs" / file.sha256, receipts, model):
                        bar.update(done - bar.n)
                        progress.report(f"Downloading {name.repository}", done / file.size)
            earlier_blobs = set(receipts.folder.glob("blobs/*"))
            paths.append(Path(hub.hf_hub_download(name.repository, wanted, revision=file.revision)))
            if not is_here and (link := snapshot / wanted).is_file():
                for made in {link, link.resolve()} - earlier_blobs:
                    if made.is_relative_to(receipts.folder):
                        receipts.add(made)
        # All files are of the listed commit, even if the branch has moved on since.
        if file.revision and file.revision != name.revision:
            _reference(name).parent.mkdir(parents=True, exist_ok=True)
            _reference(name).write_text(file.revision, encoding="utf-8")
    remove_abandoned_downloads(cache_folder())
    return paths[-1] if is_gguf(paths[-1]) else paths[-1].parent


def downloaded_models() -> list[str]:
    """The complete models in the cache, by the names that `locate` takes."""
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


def _storage(name: HubName) -> Path:
    return cache_folder() / repo_folder_name(repo_id=name.repository, repo_type="model")


def _reference(name: HubName) -> Path:
    return _storage(name) / "refs" / (name.revision or "main")


def _snapshot(name: HubName) -> Path | None:
    reference = _reference(name)
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else name.revision
    return folder if commit and (folder := _storage(name) / "snapshots" / commit).is_dir() else None
