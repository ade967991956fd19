"""Works out each token's bytes from a transformers tokenizer. The web process imports this too."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from modules.models.fast_tokenizer import FastTokenizer, byte_level
from modules.models.tekken import correct_tekken
from modules.text.vocabulary import Vocabulary


class SlowTokenizer:
    """A Python tokenizer. Each process opens it from its folder, because not all of them can be pickled."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._folder, self._trust_remote_code = folder, trust_remote_code

    @cached_property
    def _tokenizer(self) -> Any:
        return open_tokenizer(self._folder, self._trust_remote_code)

    def __reduce__(self) -> tuple[type, tuple[Path, bool]]:
        return SlowTokenizer, (self._folder, self._trust_remote_code)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def open_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # If mistral-common is installed, transformers prefers it, but it finds no special tokens in a text.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)
    correct_tekken(tokenizer, folder)
    return tokenizer


def _sentencepiece(piece: str) -> bytes:
    return bytes.fromhex(piece[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", piece) else piece.replace("▁", " ").encode()


def _raw_bytes(piece: str) -> bytes:
    return piece.encode("latin-1") if piece <= "\xff" and len(piece) == 1 else piece.encode()


def _piece_reader(tokenizer: Any) -> tuple[Callable[[str], bytes], bool]:
    """Returns the function that turns this tokenizer's pieces into bytes, and whether it adds a leading space."""
    for text in ("a café ß", "a b"):
        pieces = tokenizer.convert_ids_to_tokens(tokenizer.encode(text, add_special_tokens=False))
        for reader in (_sentencepiece, byte_level, _raw_bytes):
            spelt = b"".join(map(reader, pieces))
            if spelt.removeprefix(b" ") == text.encode():
                return reader, spelt.startswith(b" ")
    anchor = tokenizer.convert_tokens_to_string(["a"])
    return lambda piece: tokenizer.convert_tokens_to_string(["a", piece]).removeprefix(anchor).encode(), True


def _affixes(tokenizer: Any) -> tuple[list[int], list[int]]:
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def read_vocabulary(
    folder: Path, size: int, end_tokens: Iterable[int], has_encoder: bool = False, trust_remote_code: bool = False
) -> Vocabulary:
    """`size` is the model's number of logits; those that the tokenizer does not know have no text."""
    tokenizer = open_tokenizer(folder, trust_remote_code)
    reader, pads_first_word = _piece_reader(tokenizer)
    added = tokenizer.added_tokens_decoder
    token_bytes = [b""] * size
    for piece, token in tokenizer.get_vocab().items():
        if token < size:
            token_bytes[token] = piece.replace("▁", " ").encode() if token in added else reader(piece)
    special = {*tokenizer.all_special_ids, *(token for token, entry in added.items() if entry.special)}
    special |= {token for token, data in enumerate(token_bytes) if not data}
    templates = (
        tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"default": tokenizer.chat_template}
    )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    opening, closing = _affixes(tokenizer)
    return Vocabulary(
        token_bytes=token_bytes,
        special=frozenset(token for token in special if token < size),
        end_tokens=frozenset(token for token in (*end_tokens, tokenizer.eos_token_id) if token in range(size)),
        tokenizer=FastTokenizer(backend.to_str()) if backend else SlowTokenizer(folder, trust_remote_code),
        opening=tuple(opening),
        closing=tuple(closing) if has_encoder else (),
        pads_first_word=pads_first_word,
        chat_template=templates.get("default"),
        bos_text=str(tokenizer.bos_token or ""),
        eos_text=str(tokenizer.eos_token or ""),
        tool_template=templates.get("tool_use"),
        response_template=getattr(tokenizer, "response_template", None),
    )
