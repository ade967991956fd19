"""The images in chats. Each is kept once, and messages name it by its digest."""

from collections.abc import Iterable

from modules.chat.images import Image
from modules.store.database import Database


class Images:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, image: Image) -> None:
        values = (image.digest, *image.size, image.media_type, image.data)
        self._database.write("INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?)", *values)

    def among(self, digests: Iterable[str]) -> list[Image]:
        statement = "SELECT * FROM images WHERE digest = ?"
        rows = (row for digest in dict.fromkeys(digests) for row in self._database.rows(statement, digest))
        return [Image(digest, (width, height), *rest) for digest, width, height, *rest in rows]
