"""The chat template that a user has chosen for a model, in place of its own."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from modules.chat.built_in import built_in_templates
from modules.chat.template import Template, TemplateFailed
from modules.errors import BadRequest, StorageError
from modules.formats import files
from modules.store.preferences import Preferences

logger = logging.getLogger(__name__)

OWN = ""  # This value selects the model's own template.


def named_template(name: str) -> str:
    """Returns the template source for `--chat-template`, which is `auto`, a file or a built-in template's name."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]", "", text.lower())

    built_in, path = built_in_templates(), Path(name).expanduser()
    if not os.path.isfile(path):
        by_name = {"auto": OWN} | {plain(each): source for each, source in built_in.items()}
        if plain(name) not in by_name:
            raise BadRequest("--chat-template", f"{name} is no file, and none of auto, {', '.join(built_in)}")
        return by_name[plain(name)]
    text, warnings = files.decode_text(files.read_bytes(path), path.name)
    for warning in warnings:
        logger.warning("%s", warning)
    source: object = text
    # Such a file is a tokenizer's config or a text-generation-webui template.
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        content = files.parse_data(text, path.name)
        source = (
            content.get("chat_template") or content.get("instruction_template") if isinstance(content, dict) else ""
        )
    if not isinstance(source, str) or not source.strip():
        raise BadRequest("--chat-template", f"{path.name} holds no chat template")
    try:
        Template(source)
    except TemplateFailed as error:
        raise BadRequest("--chat-template", f"{path.name}, {error}") from None
    return source


class TemplateChoices:
    def __init__(self, preferences: Callable[[], Preferences], for_first_model: str | None) -> None:
        self._preferences, self._for_first_model = preferences, for_first_model

    def remember(self, model: str, source: str) -> None:
        self._preferences().set(f"template/{model}", source)

    def for_model(self, model: str) -> str | None:
        """Returns the chosen template, or None for the model's own. A database error does not stop the load."""
        source, self._for_first_model = self._for_first_model, None
        try:
            if source is not None:
                self.remember(model, source)
            elif source := self._preferences().get(f"template/{model}", OWN):
                logger.info("Using the chat template chosen for %s; --chat-template auto goes back to its own", model)
        except StorageError as error:
            logger.warning("Chat templates cannot be remembered: %s", error)
        return source or None
