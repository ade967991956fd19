"""Chats as files: Tiller's JSON and Markdown out; Tiller's, text-generation-webui's and SillyTavern's in."""

import base64
import contextlib
import json
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from modules.errors import BadRequest, StorageError
from modules.settings import validated
from modules.store import files
from modules.store.chats import Message, Setup, is_true
from modules.store.memory import Memory

FORMAT_VERSION = 1
_NO_USER_TURN = "<|BEGIN-VISIBLE-CHAT|>"


@dataclass(frozen=True)
class ChatFile:
    title: str
    details: dict[str, Any]
    messages: list[Message]
    card: dict[str, Any] | None = None
    memory: Memory = field(default_factory=Memory)
    lorebooks: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # with their names
    images: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # by digest: a media type and a file

    def data_url(self, digest: str) -> str:
        media_type, data = self.images[digest]
        return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def to_json(chat: ChatFile) -> str:
    details = {key: value for key, value in chat.details.items() if key != "character"}  # an id means nothing elsewhere
    messages = [message.model_dump(mode="json", exclude_defaults=True) for message in chat.messages]
    content = {"tiller_chat": FORMAT_VERSION, "title": chat.title, "details": details, "card": chat.card}
    extras = {
        "memory": chat.memory.model_dump(exclude={"lorebooks"}, exclude_defaults=True),
        "lorebooks": chat.lorebooks,
        "images": {digest: chat.data_url(digest) for digest in chat.images},
    }
    content |= {key: value for key, value in extras.items() if value}
    return json.dumps(content | {"messages": messages}, ensure_ascii=False, indent=1)


def to_markdown(chat: ChatFile, names: dict[str, str]) -> str:
    parts = [f"# {chat.title}"]
    for message in chat.messages:
        parts.append(f"**{names[message.role]}**")
        for each in message.attachments:
            fence = max(["``", *re.findall("`+", each.text)], key=len) + "`"
            shown = (
                f"![]({chat.data_url(each.image)})" if each.image in chat.images else f"{fence}\n{each.text}\n{fence}"
            )
            parts.append(f"Attached: {each.name}\n\n{shown}")
        parts.append(message.version.text)
    return "\n\n".join(parts) + "\n"


def parse_chat(data: bytes, name: str) -> ChatFile:
    text, title = files.decode_text(data).strip(), PurePath(name).stem
    if not text:
        raise StorageError(f"{name} is empty.")
    try:
        content = files.parse_json(text, name)
    except StorageError:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if len(lines) == 1 or not lines[0][1].rstrip().endswith("}"):
            raise
        content = [files.parse_json(line, f"{name}, line {number},") for number, line in lines]
    try:
        if isinstance(content, dict) and "tiller_chat" in content:
            return _from_tiller(content, name)
        if isinstance(content, dict) and {"internal", "data"} & content.keys():
            return _from_webui(content, title)
        entries = content if isinstance(content, list) else [content]
        if all(isinstance(entry, dict) for entry in entries) and any(
            "mes" in e or "chat_metadata" in e for e in entries
        ):
            return _from_sillytavern(entries, title)
    except (BadRequest, ValueError, TypeError, KeyError, AttributeError) as error:
        problem = f"the field {error} is missing" if isinstance(error, KeyError) else str(error)
        raise StorageError(f"{name} is damaged: {problem[:200]}.") from None
    raise StorageError(f"{name} is not a chat of Tiller, text-generation-webui or SillyTavern.")


def _from_tiller(content: dict[str, Any], name: str) -> ChatFile:
    files.check_version(name, "tiller_chat", content["tiller_chat"], FORMAT_VERSION)
    details = content.get("details", {})
    details |= validated(Setup, details | {"character": None}).model_dump()
    messages = [validated(Message, message) for message in content["messages"]]
    card = dict(content["card"]) if content.get("card") else None
    memory = validated(Memory, (content.get("memory") or {}) | {"lorebooks": []})
    books = [(str(title), dict(book)) for title, book in content.get("lorebooks") or ()]
    urls = {digest: url.partition(";base64,") for digest, url in (content.get("images") or {}).items()}
    images = {digest: (head.removeprefix("data:"), base64.b64decode(data)) for digest, (head, _, data) in urls.items()}
    return ChatFile(str(content["title"]), details, messages, card, memory, books, images)


def _with_versions(role: str, text: Any, others: list[Any], shown: Any, **fields: Any) -> Message:
    """The text that the other app showed wins over its own list of versions, which may lack an edit."""
    texts, current = list(others) or [text], int(shown or 0)
    if not 0 <= current < len(texts) or texts[current] != text:
        texts += [] if text in texts else [text]
        current = texts.index(text)
    return validated(
        Message, {"role": role, "versions": [{"text": each} for each in texts], "current": current, **fields}
    )


def _from_webui(content: dict[str, Any], title: str) -> ChatFile:
    metadata, messages = content.get("metadata") or {}, []
    rows = content["internal"] if "internal" in content else content["data"]
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise ValueError("its turns should be a list of pairs")
    for number, (user, assistant, *_) in enumerate(rows):
        for role, text in (("user", user), ("assistant", assistant)):
            extra = dict(metadata.get(f"{role}_{number}") or {})
            attached = [
                {"name": each["name"], "text": each["content"]}
                for each in extra.get("attachments", ())
                if "content" in each
            ]
            if text not in ("", None, _NO_USER_TURN) or attached:
                versions = [version["content"] for version in extra.pop("versions", ())]
                shown = extra.pop("current_version_index", 0)
                messages.append(_with_versions(role, text or "", versions, shown, attachments=attached, imported=extra))
    return ChatFile(title, {}, messages)


def _text(given: Any) -> Any:
    """Chub wraps each text in an object."""
    return given["message"] if isinstance(given, dict) else given


def _from_sillytavern(entries: list[dict[str, Any]], title: str) -> ChatFile:
    header = {} if "mes" in entries[0] else entries.pop(0)
    messages = []
    for entry in entries:
        role = "user" if is_true(entry.get("is_user")) else "system" if is_true(entry.get("is_system")) else "assistant"
        text, swipes, shown = entry.pop("mes"), entry.pop("swipes", None) or [], entry.pop("swipe_id", 0)
        messages.append(_with_versions(role, _text(text), list(map(_text, swipes)), shown, imported=entry))
    if header.get("character_name") in (None, "", "unused"):  # newer versions name the speaker only in each message
        header["character_name"] = next((m.imported.get("name") for m in messages if m.role == "assistant"), None)
    user_name = next((message.imported.get("name") for message in messages if message.role == "user"), None)
    details, memory = {"user_name": str(user_name or ""), "imported": header}, Memory()
    with contextlib.suppress(BadRequest, KeyError, TypeError):  # most have no author's note
        note = header["chat_metadata"]
        memory = validated(Memory, {"note": note["note_prompt"], "note_depth": note.get("note_depth", 4)})
    return ChatFile(title, details, messages, memory=memory if memory.note else Memory())
