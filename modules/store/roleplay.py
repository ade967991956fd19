"""From a stored chat, its setup and its character to the messages that the model reads."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from modules.chat.folding import unfolded
from modules.store.characters import Character, Lorebook, LoreEntry
from modules.store.chats import Message, Setup, Version

_OPENING = "[The conversation begins.]"  # many templates refuse a chat that the assistant starts
_CHARACTERS_A_TOKEN = 4


def imported_character(details: Mapping[str, Any]) -> Character | None:
    """Another app's chat names its character, but does not bring the card."""
    name = details["imported"].get("character_name") if isinstance(details.get("imported"), dict) else None
    return None if name in (None, "", "unused") else Character(name=str(name))


def speaker_names(details: Mapping[str, Any], character: Character | None) -> dict[str, str]:
    """`details` are the chat's."""
    character = character or imported_character(details)
    return {
        "user": details.get("user_name") or "You",
        "assistant": character.name if character else "Assistant",
        "system": "Note",
    }


def _filled_in(text: str, setup: Setup, character: Character | None) -> str:
    names = {
        "user": setup.user_name or "User",
        "char": character.nickname or character.name if character else "Assistant",
    }
    pattern = r"\{\{(user|char)\}\}|<(USER|BOT|CHAR)>"
    return re.sub(
        pattern,
        lambda found: names.get((found[1] or found[2]).lower(), names["char"]),
        text,
        flags=re.IGNORECASE | re.ASCII,
    )


def greeting(setup: Setup, character: Character | None) -> list[Message]:
    texts = [text for text in (character.first_mes, *character.alternate_greetings) if text] if character else []
    versions = [Version(text=_filled_in(text, setup, character)) for text in texts]
    return [Message(role="assistant", versions=versions)] if versions else []


def _is_mentioned(keys: Sequence[str], text: str, entry: LoreEntry) -> bool:
    for key in filter(None, map(str.strip, keys)):
        slashed = regex.fullmatch(r"/(.+)/([a-z]*)", key)
        pattern = slashed[1] if slashed else key if entry.use_regex else regex.escape(key)
        ignores_case = "i" in slashed[2] if slashed else not entry.case_sensitive
        try:
            if regex.search(pattern, text, regex.IGNORECASE if ignores_case else 0, timeout=0.05):
                return True
        except (regex.error, TimeoutError):
            if key.casefold() in text.casefold():
                return True
    return False


def _active_lore(book: Lorebook, texts: Sequence[str]) -> list[LoreEntry]:
    scanned = "\n".join(texts[-book.scan_depth :] if book.scan_depth > 0 else ())
    dormant, active = [entry for entry in book.entries if entry.enabled], list[LoreEntry]()

    def wakes(entry: LoreEntry) -> bool:
        needs_second = entry.selective and entry.secondary_keys
        return entry.constant or (
            _is_mentioned(entry.keys, scanned, entry)
            and (not needs_second or _is_mentioned(entry.secondary_keys, scanned, entry))
        )

    while woken := list(filter(wakes, dormant)):
        active += woken
        dormant = [entry for entry in dormant if entry not in woken] if book.recursive_scanning else []
        scanned += "".join(f"\n{entry.content}" for entry in woken)
    active.sort(key=lambda entry: -entry.priority)
    while (
        book.token_budget > 0 and sum(len(entry.content) for entry in active) > book.token_budget * _CHARACTERS_A_TOKEN
    ):
        active.pop()
    return sorted(active, key=lambda entry: entry.insertion_order)


def _system_text(setup: Setup, character: Character | None, texts: Sequence[str]) -> str:
    parts = [setup.system]
    if character is not None:
        lore = _active_lore(character.character_book, texts)
        own = character.system_prompt
        examples = re.sub("<START>", "", character.mes_example, flags=re.IGNORECASE).strip()
        parts = [
            own.replace("{{original}}", setup.system)
            if own
            else setup.system or "You are {{char}}, talking with {{user}}.",
            *(entry.content for entry in lore if entry.position != "after_char"),
            character.description,
            character.personality and f"{{{{char}}}}'s personality: {character.personality}",
            character.scenario and f"Scenario: {character.scenario}",
            *(entry.content for entry in lore if entry.position == "after_char"),
            examples and f"Examples of how {{{{char}}}} talks:\n{examples}",
        ]
    parts += [
        setup.user_name and "The user is called {{user}}.",
        setup.persona and f"About {{{{user}}}}: {setup.persona}",
    ]
    return _filled_in("\n\n".join(part.strip() for part in parts if part.strip()), setup, character)


def _spoken(message: Message) -> str:
    if message.role == "assistant":
        return unfolded(message.version.text)[1]
    return (
        "".join(f"Attached file {each.name}:\n{each.text}\n\n" for each in message.attachments) + message.version.text
    )


def turns(
    setup: Setup, character: Character | None, messages: Sequence[Message], next_role: str, lead: str
) -> tuple[list[dict[str, str]], list[int]]:
    """Alternating turns, and the first stored message of each turn after the system's.

    With a `lead`, or for the user's turn, the last turn is the one to be continued.
    """
    spoken: list[tuple[str, str, int]] = [
        (message.role, _spoken(message), message.id) for message in messages if not message.is_hidden
    ]
    system = _system_text(setup, character, [text for _, text, _ in spoken])
    if spoken[0][0] != "user" if spoken else next_role != "user":
        spoken.insert(0, ("user", _OPENING, spoken[0][2] if spoken else 0))
    if character and character.post_history_instructions and next_role == "assistant":
        spoken.append(
            ("user", _filled_in(character.post_history_instructions.replace("{{original}}", ""), setup, character), 0)
        )
    if spoken and spoken[-1][0] == next_role == "assistant" and not lead:
        spoken.append(("user", "[Go on.]", 0))
    if lead or next_role == "user":
        spoken.append((next_role, lead, 0))
    merged: list[dict[str, str]] = []
    origins = []
    for role, text, origin in spoken:
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += f"\n\n{text}"
        else:
            merged.append({"role": role, "content": text})
            origins.append(origin)
    return [*([{"role": "system", "content": system}] if system else []), *merged], origins
