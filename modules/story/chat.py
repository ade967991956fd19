"""Builds a prompt's messages from a stored chat, its setup and its character."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.chat.chat import Chat
from modules.formats import lore
from modules.formats.cards import Character
from modules.store.chats import Message, Setup, Turn, Version
from modules.story.lore import Scene
from modules.story.macros import Macros
from modules.story.prompt_parts import MEMORY, Part, PromptParts

_OPENING = "[The conversation begins.]"  # Many templates refuse a chat that the assistant starts.


class Conversation(NamedTuple):
    chat: Chat
    parts: list[Part]  # These are all the parts but the history, in the prompt's order.
    # For each message that can be truncated, this is the id of the first stored message in it or after it.
    origins: list[int]


def imported_character(details: Mapping[str, Any]) -> Character | None:
    """Returns a character with only a name, because an imported chat does not include the card."""
    name = details["imported"].get("character_name") if isinstance(details.get("imported"), dict) else None
    return None if name in (None, "", "unused") else Character(name=str(name))


def played_speaker(history: Sequence[Turn], character: Character | None, asked: str) -> Character | None:
    """Returns the character that the model plays in an imported chat.

    The chat's header may name someone who never speaks, such as a group.
    """
    speakers = [turn.speaker for turn in history if turn.role == "assistant" and turn.speaker]
    if asked or (speakers and not (character and character.name in speakers)):
        return Character(name=asked or speakers[0])
    return character


def speaker_names(details: Mapping[str, Any], character: Character | None) -> dict[str, str]:
    """Returns the display name of each role. `details` is the chat's `Document.details`."""
    character = character or imported_character(details)
    return {
        "user": details.get("user_name") or "You",
        "assistant": character.name if character else "Assistant",
        "system": "Note",
    }


def with_names(macros: Macros, setup: Setup, character: Character | None) -> Macros:
    char = character.nickname or character.name if character else macros.char
    return replace(macros, user=setup.user_name or macros.user, char=char)


def greeting(character: Character | None, macros: Macros) -> list[Message]:
    texts = [text for text in (character.first_mes, *character.alternate_greetings) if text] if character else []
    versions = [Version(text=macros.fill(text)) for text in texts]
    return [Message(role="assistant", versions=versions)] if versions else []


def scene(history: Sequence[Turn]) -> Scene:
    woke_at = next((turn.woke_at for turn in reversed(history) if turn.woke_at is not None), {})
    return Scene([turn.text for turn in history], len(history), woke_at)


def _top(setup: Setup, character: Character | None, material: PromptParts, macros: Macros) -> list[Part]:
    def part(label: str, *texts: str) -> Part:
        return Part(label, "\n\n".join(filter(None, (macros.fill(text).strip() for text in texts))))

    card, system = character or Character(name="None"), setup.system
    if character is not None:
        system = card.system_prompt.replace("{{original}}", system) if card.system_prompt else system
        system = system or "You are {{char}}, talking with {{user}}."
    examples = re.sub("<START>", "", card.mes_example, flags=re.IGNORECASE).strip()
    parts = [
        part("System prompt", system),
        *material.at(lore.BEFORE_CHARACTER),
        part(
            "Character",
            card.description,
            card.personality and f"{{{{char}}}}'s personality: {card.personality}",
            card.scenario and f"Scenario: {card.scenario}",
        ),
        *material.at(lore.AFTER_CHARACTER, lore.BEFORE_EXAMPLES),
        part("Examples", examples and f"Examples of how {{{{char}}}} talks:\n{examples}"),
        *material.at(lore.AFTER_EXAMPLES),
        part(
            "Persona",
            setup.user_name and "The user is called {{user}}.",
            setup.persona and f"About {{{{user}}}}: {setup.persona}",
        ),
        *material.at(MEMORY),
    ]
    return [each for each in parts if each.text or each.remark]


def _late(character: Character | None, material: PromptParts, macros: Macros, next_role: str) -> list[Part]:
    parts = material.at(lore.AT_DEPTH)
    if character and (own := character.depth_prompt):
        parts.append(Part("The card's note", macros.fill(own.content), lore.AT_DEPTH, own.depth, lore.ROLES[own.role]))
    if character and character.post_history_instructions and next_role == "assistant":
        text = macros.fill(character.post_history_instructions.replace("{{original}}", ""))
        parts.append(Part("Instructions after the history", text, lore.AT_DEPTH, 0, "user"))
    return sorted(parts, key=lambda part: -part.depth)


def _from_character_view(history: Sequence[Turn], character: Character | None, user_name: str) -> list[Turn]:
    """Turns other speakers' messages in an imported group chat into named user turns, since the model plays one."""

    def is_own(turn: Turn) -> bool:
        return turn.role == "assistant" and (character is None or turn.speaker in ("", character.name))

    users = {turn.speaker for turn in history if turn.role == "user" and turn.speaker}
    if len(users) < 2 and all(is_own(turn) for turn in history if turn.role == "assistant"):
        return list(history)
    return [
        turn if is_own(turn) else turn._replace(role="user", text=f"{turn.speaker or user_name or 'User'}: {turn.text}")
        for turn in history
    ]


def conversation(
    setup: Setup,
    character: Character | None,
    history: Sequence[Turn],
    material: PromptParts,
    macros: Macros,
    next_role: str = "assistant",
    lead: str = "",
) -> Conversation:
    """Builds the chat for a prompt. With a `lead`, or on the user's turn, the last message is to be continued."""
    top, late = _top(setup, character, material, macros), _late(character, material, macros, next_role)
    turns = _from_character_view(history, character, setup.user_name)
    notes: list[Turn] = []
    # The deepest goes in last, so that earlier indices stay valid.
    for part in (part for part in reversed(late) if part.text):
        place = max(len(history) - part.depth, 0)
        origin = history[place].id if place < len(history) else 0
        # A part without a role joins the user's turn, because some templates move every system message to the top.
        notes.append(Turn(origin, part.role or "user", part.text if part.role else f"[{part.text}]"))
        turns.insert(place, notes[-1])
    first = next((turn for turn in turns if turn.role != "system"), Turn(0, next_role, ""))
    if first.role != "user":
        turns.insert(0, Turn(first.id, "user", _OPENING))
    if turns and turns[-1].role == next_role == "assistant" and not lead:
        turns.append(Turn(0, "user", "[Go on.]"))
    if lead or next_role == "user":
        turns.append(Turn(0, next_role, lead))
    system = "\n\n".join(part.text for part in top if part.text)
    messages, origins = [{"role": "system", "content": system}] if system else [], []
    placed: list[tuple[int, str]] = []
    for turn in turns:
        origin, role, text, *_ = turn
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += f"\n\n{text}"
        else:
            messages.append({"role": role, "content": text})
            origins += [] if role == "system" else [origin]
        if role != "system" and any(turn is note for note in notes):
            placed.append((len(messages) - 1, text if role == "user" else f"[{text}]"))
    from_end = [(at - len(messages), text) for at, text in placed]
    chat = Chat(messages, continues=bool(lead) or next_role == "user", notes=from_end)
    return Conversation(chat, top + late, origins)
