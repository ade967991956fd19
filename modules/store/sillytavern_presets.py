"""What differs in SillyTavern's text-completion presets, beyond the names that are aliases."""

import re
from typing import Any

# Its own bookkeeping, and other back ends' stage orders.
_NOT_SETTINGS = (
    "name",
    "preset",
    "extensions",
    "max_length",
    "truncation_length",
    "rep_pen_size",
    "samplers",
    "sampler_order",
    "samplers_priorities",
    "spaces_between_special_tokens",
)
_RENAMED = (("genamt", "max_tokens"), ("ignore_eos_token", "ignore_eos"))
_TOKEN_IDS = re.compile(r"\[\s*\d{1,9}(\s*,\s*\d{1,9})*\s*\]")


def _token_ids(text: str) -> list[int] | None:
    return [int(number) for number in re.findall(r"\d+", text)] if _TOKEN_IDS.fullmatch(text.strip()) else None


def translate(fields: dict[str, Any]) -> list[str]:
    """Rewrites the fields in place. Returns a warning for each thing that has no equal here."""
    warnings = []
    for name in _NOT_SETTINGS:
        fields.pop(name, None)
    for theirs, ours in _RENAMED:
        if theirs in fields:
            fields.setdefault(ours, fields.pop(theirs))
    lines = [line.strip() for line in str(fields.pop("banned_tokens", None) or "").splitlines() if line.strip()]
    if tokens := [token for line in lines for token in _token_ids(line) or ()]:
        fields["custom_token_bans"] = tokens
    if phrases := [line.removeprefix('"').removesuffix('"') for line in lines if _token_ids(line) is None]:
        fields["banned_strings"] = phrases
    if isinstance(entries := fields.get("logit_bias"), list):
        fields["logit_bias"] = {}
        for entry in entries:
            ids = _token_ids(str(entry.get("text"))) if isinstance(entry, dict) else None
            if ids is None:
                warnings.append(f"the bias {str(entry)[:80]} is left out: give token ids, as in [123]")
            else:
                fields["logit_bias"].update(dict.fromkeys(ids, entry.get("value", 0)))
    return warnings
