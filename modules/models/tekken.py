"""Corrects how Mistral's Tekken tokenizer cuts a text into words.

Several of Mistral's `tokenizer.json` files were converted with Llama 3's pattern, and fine-tunes have copied them.
transformers' `fix_mistral_regex` goes by the config alone: it passes over a fine-tune that version 5 saved, and
spoils a Mistral model that has another large vocabulary. So the vocabulary itself is looked at here.
"""

from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

from modules.models.fast_tokenizer import byte_level
from modules.models.model_files import read_json

_FAMILIES = ("mistral", "ministral", "pixtral", "voxtral")
_SPECIAL_TOKENS = 1000  # Tekken begins with these, and goes on with the 256 bytes in their order.

_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_PATTERN = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def correct_tekken(tokenizer: Any, folder: Path) -> None:
    """Corrects a transformers tokenizer in place if it is Tekken, and leaves any other as it is."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and _has_tekken_vocabulary(backend) and _is_mistral(folder):
        split = pre_tokenizers.Split(Regex(_PATTERN), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
        if not (folder / "tokenizer.json").is_file():
            # transformers has converted `tekken.json`, and in doing so leaves out BOS and EOS.
            tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
            tokenizer.add_bos_token = True


def _has_tekken_vocabulary(tokenizer: Tokenizer) -> bool:
    pieces = (tokenizer.id_to_token(_SPECIAL_TOKENS + byte) or "" for byte in range(256))
    return all(byte_level(piece) == bytes([byte]) for byte, piece in enumerate(pieces))


def _is_mistral(folder: Path) -> bool:
    """Other makers have borrowed the vocabulary, and may have trained with a pattern of their own."""
    config = read_json(folder / "config.json")
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    return any(str(part.get("model_type")).startswith(_FAMILIES) for part in parts)
