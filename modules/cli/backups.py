"""The commands `backup` and `restore`."""

import argparse
from contextlib import closing
from pathlib import Path

from rich.filesize import decimal

from modules.cli.flags import add_data_folder_flag, path_flag
from modules.data_folder.archive import save_archive, unpack_archive
from modules.data_folder.folder import WORK, DataFolder
from modules.data_folder.opening import open_database, set_aside_if_damaged
from modules.data_folder.restoring import from_folder, restore, staging
from modules.errors import StorageError
from modules.file_system import remove_folder


def _parse(command: str, description: str, file_help: str, arguments: list[str]) -> tuple[DataFolder, Path]:
    parser = argparse.ArgumentParser(f"tiller {command}", description=description, allow_abbrev=False)
    parser.add_argument("file", metavar="FILE", type=path_flag, help=file_help)
    add_data_folder_flag(parser.add_argument)
    flags = parser.parse_args(arguments)
    return DataFolder(flags.data_dir), flags.file


def backup_command(arguments: list[str]) -> int:
    description = "Writes the data folder, without its models, into one zip file. A server may be running."
    folder, target = _parse("backup", description, "the zip file to write", arguments)
    for warning in save_archive(folder, target):
        print(f"Warning: {warning}")
    print(f"Backed up {folder.path} to {target} ({decimal(target.stat().st_size)}).")
    return 0


def restore_command(arguments: list[str]) -> int:
    description = "Puts a backup in the place of what the data folder holds, and keeps that as a snapshot."
    folder, source = _parse("restore", description, "a backup's zip file, or a snapshot's folder", arguments)
    if not source.exists():
        raise StorageError(f"{source} does not exist.")

    def from_archive(target: Path) -> None:
        with source.open("rb") as file:
            unpack_archive(file, source.name, target)

    with folder.locked():
        if address := folder.page_address():
            raise StorageError(
                f"Tiller is running on {folder.path}. Stop it first, or use Backups in its page: {address}"
            )
        with staging(folder, from_folder(source) if source.is_dir() else from_archive, source.name) as staged:
            was_empty = [path.name for path in folder.path.iterdir()] == [WORK]
            set_aside_if_damaged(folder)
            with closing(open_database(folder)) as database:
                kept = restore(folder, database, staged)
        if was_empty:
            remove_folder(kept)
    print(f"Restored {source} into {folder.path}." + ("" if was_empty else f" What it replaced is kept in {kept}."))
    return 0
