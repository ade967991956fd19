"""BPE from the merges in a GGUF file, which only names the way in which a text is first cut into words."""

import json
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from tokenizers import models, pre_tokenizers

from modules.models.fast_tokenizer import FastTokenizer
from modules.models.gguf.header import Unsupported

_Json = dict[str, Any]


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each pattern splits the words that the previous one gave.
    ignore_merges: bool = False  # If this is set, a word that is a token is taken whole.
    adds_bos: bool = False  # This is the default, for a file without `add_bos_token`.
    has_default_bos: bool = True  # If this is not set, a file without `bos_token_id` has no BOS.


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# This follows a \p{N}, and groups digits in threes from the right. Only the first group of a number looks ahead to the
# number's end, which keeps the time linear.
_THOUSANDS = r"(?:(?<=\p{N}\p{N})\p{N}{2}|\p{N}{0,2}(?=(?:\p{N}{3})*+(?!\p{N})))"


def _by_letters(digits: str, letters: str = r"\p{L}", after_marks: str = r"[\r\n]*") -> tuple[str]:
    return (rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+{after_marks}|{_SPACES}",)


def _by_case(digits: str, suffix: str = "") -> tuple[str]:
    """As in llama.cpp, only ASCII letters have a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return (rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


PRE_TOKENIZERS: Mapping[str, PreTokenizer] = MappingProxyType(
    {
        name: pre_tokenizer
        for names, pre_tokenizer in (
            ("gpt-2 olmo", PreTokenizer((_GPT2,))),
            ("smollm refact starcoder", PreTokenizer((r"\p{N}", _GPT2))),
            ("llama-bpe llama3 llama-v3 falcon3 lfm2", PreTokenizer(_by_letters("{1,3}"), True, True)),
            ("dbrx smaug-bpe", PreTokenizer(_by_letters("{1,3}"))),
            ("glm4 glm5", PreTokenizer(_by_letters("{1,3}"), True, has_default_bos=False)),
            ("qwen2 deepseek-r1-qwen", PreTokenizer(_by_letters(""))),
            ("qwen35", PreTokenizer(_by_letters("", r"\p{L}\p{M}"))),
            ("seed-coder", PreTokenizer(_by_letters("", after_marks=""))),
            ("tekken pixtral", PreTokenizer(_by_case(""), True, True)),
            ("tekken-num3", PreTokenizer(_by_case(_THOUSANDS), True, True)),
            ("gpt-4o", PreTokenizer(_by_case("{1,3}", f"(?:{_SUFFIX})?"))),
        )
        for name in names.split()
    }
)


def byte_level_tokenizer(
    ids: Mapping[str, int], merges: Sequence[str], pre: str, whole: Mapping[str, int], stripping: Collection[str]
) -> FastTokenizer:
    """`whole` pieces are found in a text before it is cut, and those in `stripping` take the spaces after them."""
    pre_tokenizer = PRE_TOKENIZERS[pre]
    steps = [_split(pattern) for pattern in pre_tokenizer.patterns]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    if lacking := sorted(set(pre_tokenizers.ByteLevel.alphabet()) - ids.keys()):
        # Nothing merges across a byte that has no token.
        steps.append(_split("|".join(rf"\x{{{ord(character):x}}}" for character in lacking), "Removed"))
    model = {"vocab": ids, "merges": _usable(merges, ids), "ignore_merges": pre_tokenizer.ignore_merges}
    return _tokenizer(model, None, steps, whole, stripping)


def gemma4_tokenizer(
    ids: Mapping[str, int], merges: Sequence[str], whole: Mapping[str, int], stripping: Collection[str]
) -> FastTokenizer:
    """Gemma 4 merges characters, not bytes, along a whole line. It spells spaces and bytes as SentencePiece does."""
    if any(f"<0x{byte:02X}>" not in ids for byte in range(256)):
        raise Unsupported("a Gemma 4 vocabulary without a token for each byte")
    usable = _usable(merges, ids)
    # llama.cpp takes a run of line breaks whole if it is a token. With Gemma 4's own merges, that changes nothing.
    runs = {piece: token for piece, token in ids.items() if not piece.strip("\n")}
    run_model = models.BPE(runs, [(left, right) for left, right in usable if left in runs and right in runs])
    if any(len(run_model.tokenize(run)) != 1 for run in runs):
        raise Unsupported("a Gemma 4 vocabulary with other merges of line breaks")
    model = {"vocab": ids, "merges": usable, "byte_fallback": True}
    normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    return _tokenizer(model, normalizer, [_split(r"\n+")], whole, stripping)


def _split(pattern: str, behavior: str = "Isolated") -> _Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _usable(merges: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Leaves out repeats, and the merges that the `tokenizers` library would refuse."""
    pairs = (merge.partition(" ") for merge in dict.fromkeys(merges))
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _tokenizer(
    model: _Json, normalizer: _Json | None, steps: list[_Json], whole: Mapping[str, int], stripping: Collection[str]
) -> FastTokenizer:
    """Writes the `tokenizer.json` directly, so that only a process which encodes text pays for building the model."""
    flags = dict.fromkeys(("single_word", "lstrip", "normalized", "special"), False)
    added = [{"id": token, "content": piece, "rstrip": piece in stripping, **flags} for piece, token in whole.items()]
    definition = {
        "added_tokens": added,
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", **model},
    }
    return FastTokenizer(json.dumps(definition, ensure_ascii=False, separators=(",", ":")))
