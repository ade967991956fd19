"""The two places that a model is downloaded to, the Hugging Face cache and the models folder, and finding it there."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from modules.hub import repositories
from modules.hub.receipts import Receipts
from modules.hub.repositories import HubName
from modules.models.model_files import is_gguf


class Downloaded(NamedTuple):
    name: str  # The Model tab lists the model under this name.
    path: Path


@dataclass(frozen=True)
class Destination:
    folder: Path  # The repository's files appear here under their own names.
    name: str  # This is the folder's name as `--model` takes it.
    receipts: Receipts
    blobs: Path | None = None  # Only the cache has this folder, which holds the files' contents.

    def path_of(self, file: str) -> Path:
        """Returns a repository file's path, which cannot lead out of the folder whatever the name."""
        steps = PurePosixPath(file.replace("\\", "/")).parts
        return self.folder.joinpath(*(step.replace(":", "_") for step in steps if step.strip("/") not in ("", "..")))

    def model_of(self, file: str) -> Downloaded:
        """Returns the model that a file belongs to: a GGUF file is one itself, and other files belong to the folder."""
        if not is_gguf(file):
            return Downloaded(self.name, self.folder)
        path = self.path_of(file)
        return Downloaded(f"{self.name}/{path.relative_to(self.folder).as_posix()}", path)


def _stem(name: HubName) -> str:
    return name.repository + ("" if name.revision in (None, "main") else f"@{name.revision}")


def in_cache(name: HubName, commit: str) -> Destination:
    storage = repositories.storage_folder(name)
    return Destination(
        storage / "snapshots" / commit, _stem(name), Receipts(repositories.cache_folder(), storage), storage / "blobs"
    )


def in_models_folder(name: HubName, models_folder: Path, for_gguf: bool) -> Destination:
    """GGUF files go in `owner/repository`, as in LM Studio, and a checkpoint goes in `owner_repository`."""
    repository, at, revision = _stem(name).partition("@")
    folder = (repository if for_gguf else repository.replace("/", "_")) + at + revision.replace("/", "_")
    return Destination(models_folder / folder, folder, Receipts(models_folder, models_folder / folder))


def earlier_destinations(name: HubName, models_folder: Path | None) -> list[Destination]:
    """Returns the existing folders that earlier downloads of this repository may have used."""
    places = [in_cache(name, snapshot.name)] if (snapshot := repositories.snapshot_folder(name)) else []
    places += [in_models_folder(name, models_folder, for_gguf) for for_gguf in (False, True) if models_folder]
    return [place for place in places if place.folder.is_dir()]


def find_downloaded(name: HubName, models_folder: Path | None) -> Downloaded | None:
    """Returns the model if it is complete in the cache or the models folder. This needs no network."""
    for place in earlier_destinations(name, models_folder):
        if path := name.model_in(place.folder):
            return place.model_of("" if path == place.folder else path.relative_to(place.folder).as_posix())
    return None
