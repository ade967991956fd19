"""Translates `reasoning_effort` and `reasoning_budget` into a model's template options and token budget."""

from types import MappingProxyType
from typing import Any

from modules.chat.format import ChatFormat
from modules.chat.probing import THINKING_SWITCHES
from modules.settings import Settings

# These token budgets apply when the template has no effort levels of its own.
_BUDGETS = MappingProxyType({"minimal": 256, "low": 1024, "medium": 4096})


def switched(thinks: bool) -> dict[str, Any]:
    return dict.fromkeys(THINKING_SWITCHES, thinks)


def template_options(chat_format: ChatFormat, settings: Settings) -> dict[str, Any]:
    if not (effort := settings.reasoning_effort):
        return {}
    level = "low" if effort == "none" else effort
    return switched(effort != "none") | ({"reasoning_effort": level} if chat_format.takes_effort(level) else {})


def thinking_budget(chat_format: ChatFormat, settings: Settings) -> int | None:
    effort, budget = settings.reasoning_effort, settings.reasoning_budget
    if budget >= 0 or effort == "none":
        return max(budget, 0)
    return _BUDGETS[effort] if effort in _BUDGETS and not chat_format.takes_effort(effort) else None
