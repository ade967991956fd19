"""Imports and exports chats of any length, without blocking other saves."""

from typing import Literal

from modules.errors import StorageError
from modules.router.sandbox import Sandbox, SandboxFailed
from modules.store import chat_files
from modules.store.chat_files import ChatFile
from modules.store.chat_import import read_chat
from modules.store.chats import Message
from modules.story.chat import speaker_names
from modules.workspace.events import Events, Json
from modules.workspace.prompts import Stores
from modules.workspace.settings import SettingsBook

_LARGE_FILE = 4 << 20


class ChatTransfer:
    def __init__(self, stores: Stores, events: Events, settings: SettingsBook) -> None:
        self._stores, self._events, self._settings = stores, events, settings
        self.store, self._read = stores.chats, Sandbox(read_chat)

    def import_file(self, data: bytes, name: str) -> Json:
        # Parsing a long chat in this process would block every thread. A large file gets a process of its own,
        # which ends with the import and so frees its memory.
        try:
            chat, messages, images = (Sandbox(read_chat) if len(data) > _LARGE_FILE else self._read)(data, name)
        except SandboxFailed as error:
            raise StorageError(f"{name} is damaged or too large for the memory: reading it {error}.") from None
        details, own_settings = chat.details, chat.details.pop("settings", None)
        with self.store.importing(chat.title, messages) as number:
            for image in images:
                self.store.images.add(image)
            if chat.card:
                characters = self._stores.characters
                details["character"] = characters.find(chat.card_uid) or characters.add(chat.card, chat.picture)
            books = [self._stores.lorebooks.add_once(*book) for book in chat.lorebooks]
            with self.store.database.transaction():
                self.store.reveal(number, details)
                self._settings.adopt(number, own_settings)
                self._stores.memories.change(number, **dict(chat.memory) | {"lorebooks": books})
        for topic in ("character", "lorebook", "chat"):
            self._events.publish(topic, id=number)
        return {"id": number, "warnings": chat.warnings}

    def export(self, id: int, suffix: Literal["json", "md"]) -> tuple[str, bytes]:
        """Returns the chat's file name and its content."""
        stores = self._stores
        with self.store.database.reading():
            document, own, memory = self.store.get(id), self._settings.own_fields(id), stores.memories.get(id)
            details = document.details | {"pick_seed": document.details.get("pick_seed", id)}
            details |= {} if own is None else {"settings": own}
            number = document.details.get("character")
            card, character = stores.characters.card(number), stores.characters.get(number)
            picture, uid = stores.characters.picture(number), stores.characters.uid(number)
            used = [each for each in stores.lorebooks.listed() if each[0] in memory.lorebooks]
            books = [(name, stores.lorebooks.raw("lorebook", book)) for book, name in used]
            shown, rows = self.store.images.among(self.store.image_digests(id)), self.store.rows(id)
        messages = (Message.model_validate_json(fields) for _, _, fields in rows)
        images = {image.digest: (image.media_type, image.data) for image in shown}
        chat = ChatFile(document.title, details, messages, card, memory, books, images, picture=picture, card_uid=uid)
        if suffix == "json":
            return f"{chat.title}.json", chat_files.to_json(chat)
        return f"{chat.title}.md", chat_files.to_markdown(chat, speaker_names(details, character))
