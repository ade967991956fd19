"""Translates the parts of SillyTavern's text-completion presets that setting aliases do not cover."""

import re
from collections.abc import Sequence
from typing import Any

# These are SillyTavern's own bookkeeping, and the sampler orders for other back ends.
_NOT_SETTINGS = (
    "name",
    "preset",
    "extensions",
    "max_length",
    "truncation_length",
    "rep_pen_size",
    "samplers",
    "samplers_priorities",
    "spaces_between_special_tokens",
)
_RENAMED = (("genamt", "max_tokens"), ("ignore_eos_token", "ignore_eos"))
_KOBOLD_STAGES = ("top_k", "top_a", "top_p", "tfs", "typical_p", "temperature", "repetition_penalty")
_TOKEN_IDS = re.compile(r"\[\s*\d{1,9}(\s*,\s*\d{1,9})*\s*\]")


def _token_ids(text: str) -> list[int] | None:
    return [int(number) for number in re.findall(r"\d+", text)] if _TOKEN_IDS.fullmatch(text.strip()) else None


def translate(fields: dict[str, Any]) -> list[str]:
    """Rewrites the fields in place. Returns a warning for each thing that has no equivalent in Tiller."""
    warnings = []
    if (order := fields.pop("sampler_order", None)) and not fields.get("sampler_priority"):
        numbers = dict.fromkeys(int(number) for number in re.findall(r"\d{1,9}", str(order)))
        fields["sampler_priority"] = [_KOBOLD_STAGES[number] for number in numbers if number < len(_KOBOLD_STAGES)]
        warnings += [f"the stage {n} of sampler_order is left out" for n in numbers if n >= len(_KOBOLD_STAGES)]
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
            text = str(entry.get("text") or "").strip() if isinstance(entry, dict) else ""
            text = text[1:-1] if text.startswith("{") and text.endswith("}") else text  # Braces keep outer spaces.
            is_text = re.search(r"[^\d\s.+_-]", text) and len(text) <= 100  # A number would be read as a token id.
            keys: Sequence[int | str] = _token_ids(text) or ([text] if is_text else [])
            if keys:
                fields["logit_bias"].update(dict.fromkeys(keys, entry.get("value", 0)))
            else:
                warnings.append(f"the bias {str(entry)[:80]} is left out: give a short text, or ids as in [123]")
    return warnings
