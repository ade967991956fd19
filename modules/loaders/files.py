"""From what the user called a model to its files on this machine."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from modules.errors import LoadError, suggestion

logger = logging.getLogger(__name__)

_SMALL_FILES = (".json", ".txt", ".model", ".spm", ".jinja", ".py", ".tiktoken")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "spiece.model", "adapter_config.json")


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def local_models(folder: str | Path | None) -> list[str]:
    entries = sorted(Path(folder).iterdir()) if folder and Path(folder).is_dir() else []
    return [
        entry.name
        for entry in entries
        if is_gguf(entry)
        or (entry / "config.json").is_file()
        or (entry.is_dir() and any(map(is_gguf, entry.iterdir())))
    ]


def read_json(path: Path) -> dict[str, object]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} should hold a JSON object.")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that hold a model's weights, whether they are all there or not."""
    for suffix, stem in ((".safetensors", "model"), (".bin", "pytorch_model")):
        if (index := folder / f"{stem}{suffix}.index.json").is_file():
            shards = read_json(index).get("weight_map")
            return [folder / name for name in sorted(set(shards.values()))] if isinstance(shards, dict) else []
        if (folder / f"{stem}{suffix}").is_file():
            return [folder / f"{stem}{suffix}"]
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("adapter_model.bin"))


def locate(name: str, model_dir: str | None = None) -> Path:
    """A GGUF file or a model's folder. Downloads it unless it is here already."""
    places = [Path(model_dir) / name] if model_dir else []
    for path in (*places, Path(name).expanduser()):
        if os.path.exists(path):
            return _within(path.absolute())
    owner, _, rest = name.partition("/")
    repository, _, file = rest.partition("/")
    try:
        validate_repo_id(f"{owner}/{repository}" if rest else name)
        is_hub_name = is_gguf(file) or not (file or (is_gguf(name) and not rest))
    except hub_errors.HFValidationError:
        is_hub_name = False
    if not is_hub_name:
        raise LoadError(f"There is no file or folder {name}{suggestion(name, local_models(model_dir))}.")
    repository = f"{owner}/{repository}" if rest else name
    return _cached(repository, file) or _download(repository, file, suggestion(name, local_models(model_dir)))


def _within(path: Path) -> Path:
    if path.is_file():
        if is_gguf(path):
            return path
        if not (path.parent / "config.json").is_file():
            raise LoadError(f"{path} is not a GGUF file, and there is no config.json beside it.")
        return path.parent
    if ((path / "config.json").is_file() and weight_files(path)) or (path / "adapter_config.json").is_file():
        return path
    files = [entry.name for entry in sorted(path.iterdir()) if is_gguf(entry)]
    if not files:
        raise LoadError(f"{path} holds no model: it needs a GGUF file, or a config.json and weights.")
    return path / _only_gguf(files, str(path))


def first_gguf_parts(files: list[str]) -> list[str]:
    """Without vision projectors, and without the later parts of a split file."""
    return [f for f in files if is_gguf(f) and "mmproj" not in f and ("-of-0" not in f or "-00001-of-" in f)]


def _only_gguf(files: list[str], place: str) -> str:
    choices = first_gguf_parts(files)
    if len(choices) != 1:
        raise LoadError(f"{place} holds several GGUF files. Name one, as in {place}/{files[0]}: {', '.join(files)}")
    return choices[0]


def _cached(repository: str, file: str) -> Path | None:
    for marker in [file] if file else ["config.json", "adapter_config.json"]:
        if isinstance(found := hub.try_to_load_from_cache(repository, marker), str):
            if file:
                return Path(found)
            folder = Path(found).parent
            weights = weight_files(folder)
            if weights and all(map(Path.is_file, weights)) and any((folder / n).is_file() for n in _TOKENIZER_FILES):
                return folder
    return None


def _download(repository: str, file: str, hint: str) -> Path:
    with explaining_hub_errors(repository, hint):
        files = [entry.rfilename for entry in hub.model_info(repository).siblings or []]
        logger.info("Fetching %s", repository)
        # What marks a model as complete comes last, so that an interrupted download is noticed next time.
        paths = [Path(hub.hf_hub_download(repository, name)) for name in wanted_files(repository, files, file)]
    return paths[-1] if is_gguf(paths[-1]) else paths[-1].parent


@contextmanager
def explaining_hub_errors(repository: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise LoadError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run `hf auth login`."
        ) from None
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


def wanted_files(repository: str, files: list[str], file: str) -> list[str]:
    top = [name for name in files if "/" not in name]
    weights = [name for name in top if name.endswith(".safetensors") and not name.startswith("consolidated")]
    weights = weights or [name for name in top if name.endswith(".bin") and "model" in name]
    if weights and not file:
        return [name for name in top if name.endswith(_SMALL_FILES)] + weights
    ggufs = [name for name in files if is_gguf(name)]
    if not ggufs or (file and file not in ggufs):
        raise LoadError(f"{repository} has no {file or 'weights that Tiller can load'}{suggestion(file, ggufs)}.")
    file = file or _only_gguf(ggufs, repository)
    stem = file.partition("-00001-of-")[0]
    return [name for name in ggufs if name != file and name.startswith(f"{stem}-0") and "-of-" in name] + [file]


def downloaded_models() -> list[str]:
    """The complete models in Hugging Face's cache, by the names that `locate` takes."""
    try:
        repositories = [entry for entry in hub.scan_cache_dir().repos if entry.repo_type == "model"]
    except hub_errors.CacheNotFound:
        return []
    names = [entry.repo_id for entry in repositories if _cached(entry.repo_id, "")]
    for entry in repositories:
        for revision in entry.revisions:
            paths = (file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files)
            names += [f"{entry.repo_id}/{path}" for path in paths if is_gguf(path)]
    return sorted(set(names))
