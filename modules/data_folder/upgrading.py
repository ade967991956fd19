"""Creates a database, or migrates an old one after keeping a copy of it."""

from contextlib import closing
from pathlib import Path

from modules.data_folder.folder import UPGRADE_COPIES, copy_database, flush, temporary_folder
from modules.errors import StorageError
from modules.file_system import move
from modules.store.database import connect, explained
from modules.store.migrations import NEWEST, migrate, version_of


def upgrade(path: Path) -> None:
    with explained(path):
        if not path.exists():
            path.touch(0o600)
        with closing(connect(path)) as connection:
            if (version := version_of(connection)) > NEWEST:
                raise StorageError(f"{path} was written by a newer Tiller; upgrade to open it.")
            # An earlier copy of this version stays, since it may hold what has been lost since.
            if (
                0 < version < NEWEST
                and not (copy := path.with_name(UPGRADE_COPIES.replace("*", str(version)))).exists()
            ):
                with temporary_folder(copy.with_suffix(".copy.part")) as scratch:
                    copy_database(path, scratch / copy.name)
                    flush(scratch)
                    move(scratch / copy.name, copy)
            migrate(connection)
