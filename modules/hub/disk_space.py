"""How much of the disk a model takes, and the deleting of what Tiller has downloaded."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from modules.errors import LoadError
from modules.file_system import remove_file
from modules.hub.receipts import FILE_NAME, Receipts
from modules.models.model_files import gguf_models, is_gguf, projector_for, weight_files

PART_KEPT_FOR = 14 * 86_400  # seconds in which an interrupted download can be resumed


def model_files(model: Path) -> list[Path]:
    """Those of a folder or a GGUF file that are here, with the vision projector that was downloaded for it."""
    if is_gguf(model) and not model.is_dir():
        files = [*weight_files(model), *filter(None, [_projector(model)])]
    else:  # a GGUF file in a checkpoint's folder is a model of its own
        inside = (Path(folder, name) for folder, _, names in os.walk(model) for name in names)
        files = [file for file in inside if not is_gguf(file) and file.name != FILE_NAME]
    return [file for file in files if file.is_file()]


def _projector(model: Path) -> Path | None:
    name = projector_for(model.name, _names_beside(model))
    return model.with_name(name) if name else None


def _names_beside(model: Path) -> list[str]:
    return os.listdir(model.parent) if model.parent.is_dir() else []


def size_on_disk(model: Path) -> int:
    return sum(file.stat().st_size for file in model_files(model))


def _blob(link: Path) -> Path:
    """In the Hugging Face cache a model's files are links into its repository's `blobs`. Any other file is itself."""
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link


def receipts_for(model: Path, roots: Iterable[Path]) -> Receipts | None:
    """None unless Tiller downloaded all of the model's weights."""
    for receipts in filter(None, (Receipts.around(root, model) for root in roots)):
        weights = weight_files(model)
        if weights and {*weights, *map(_blob, weights)} <= receipts.files():
            return receipts
    return None


def files_to_delete(model: Path, receipts: Receipts) -> list[Path]:
    """The model's files that Tiller downloaded, except for those that another model or revision needs too."""
    own, files = receipts.files(), set(model_files(model))
    if is_gguf(model):
        files -= {_projector(model.with_name(name)) for name in gguf_models(_names_beside(model)) if name != model.name}
    files &= own
    others = (link for link in receipts.folder.glob("snapshots/**/*") if link not in files)
    blobs = {_blob(file) for file in files} - files - {_blob(link) for link in others}
    return [*files, *(blobs & own)]


def delete_model(model: Path, receipts: Receipts) -> None:
    try:
        for file in (files := files_to_delete(model, receipts)):
            with contextlib.suppress(FileNotFoundError):
                remove_file(file)
        _remove_empty_folders(files, receipts)
    except OSError as error:
        raise LoadError(f"{error.filename} could not be deleted: {error.strerror}.") from None


def _remove_empty_folders(deleted: list[Path], receipts: Receipts) -> None:
    def prune(paths: Iterable[Path]) -> None:
        folders = {folder for path in paths for folder in path.parents if receipts.root in folder.parents}
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()

    snapshots = set(receipts.folder.glob("snapshots/*"))
    prune(deleted)
    # To huggingface_hub, a reference to a snapshot that has gone makes the whole repository corrupt.
    gone = {snapshot.name.encode() for snapshot in snapshots if not snapshot.exists()}
    references = [path for path in receipts.folder.glob("refs/**/*") if path.is_file() and path.read_bytes() in gone]
    for reference in references:
        reference.unlink()
    receipts.remove_if_spent()
    # Without symbolic links, only unfinished files were ever in `blobs`, so no deleted file leads there.
    if gone:
        with contextlib.suppress(OSError):
            (receipts.folder / "blobs").rmdir()
    prune([*references, receipts.folder / FILE_NAME])


def remove_abandoned_downloads(root: Path) -> None:
    """Deletes each download that nobody has resumed for two weeks, with the files that it had finished."""
    for receipts in Receipts.all_in(root):
        for part, model in receipts.parts().items():
            with contextlib.suppress(OSError, LoadError):  # a lock that is held raises a TimeoutError
                if time.time() - part.lstat().st_mtime < PART_KEPT_FOR:
                    continue
                with FileLock(lock := part.with_suffix(".lock"), timeout=0):
                    part.unlink()
                lock.unlink(missing_ok=True)
                if not _has_weights(model) and model not in receipts.parts().values():
                    delete_model(model, receipts)
                _remove_empty_folders([part], receipts)


def _has_weights(model: Path) -> bool:
    """The user or another program may have finished the download."""
    return bool(weights := weight_files(model)) and all(map(Path.is_file, weights))
