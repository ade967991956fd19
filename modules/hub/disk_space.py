"""Measures a model's size on disk, and deletes what Tiller has downloaded."""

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

PART_KEPT_FOR = 14 * 86_400  # An interrupted download can be resumed for this many seconds.


def model_files(model: Path) -> list[Path]:
    """Returns the existing files of a model folder or a GGUF file, including its vision projector."""
    if is_gguf(model) and not model.is_dir():
        files = [*weight_files(model), *filter(None, [_projector(model)])]
    else:  # A GGUF file in a checkpoint's folder is a separate model.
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
    """Returns the blob that a file in the Hugging Face cache links to, or the file itself if it is not a link."""
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link


def receipts_for(model: Path, roots: Iterable[Path]) -> Receipts | None:
    """Returns the model's receipts, or None unless Tiller downloaded all of its weights."""
    for receipts in filter(None, (Receipts.around(root, model) for root in roots)):
        weights = weight_files(model)
        if weights and {*weights, *map(_blob, weights)} <= receipts.files():
            return receipts
    return None


def files_to_delete(model: Path, receipts: Receipts) -> list[Path]:
    """Returns the model's files that Tiller downloaded, except those that another model or revision also needs."""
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
    receipts.remove_if_empty()
    # Without symbolic links, `blobs` only ever held unfinished files, so pruning the deleted files' folders misses it.
    if gone:
        with contextlib.suppress(OSError):
            (receipts.folder / "blobs").rmdir()
    prune([*references, receipts.folder / FILE_NAME])


def remove_abandoned_downloads(root: Path) -> None:
    """Deletes each download that nobody has resumed for two weeks, with the files that it had finished."""
    for receipts in Receipts.all_in(root):
        for part, model in receipts.parts().items():
            with contextlib.suppress(OSError, LoadError):  # A lock that is held raises TimeoutError, an OSError.
                if time.time() - part.lstat().st_mtime < PART_KEPT_FOR:
                    continue
                with FileLock(lock := part.with_suffix(".lock"), timeout=0):
                    part.unlink()
                lock.unlink(missing_ok=True)
                if not _has_weights(model) and model not in receipts.parts().values():
                    delete_model(model, receipts)
                _remove_empty_folders([part], receipts)


def _has_weights(model: Path) -> bool:
    """Returns whether the weights are complete, since the user or another program may have finished the download."""
    return bool(weights := weight_files(model)) and all(map(Path.is_file, weights))
