"""Byte-level BPE from a GGUF file, which only names the way in which a text is first cut into words."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

from modules.models.fast_tokenizer import FastTokenizer


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each pattern splits the words that the previous one gave.
    prefers_whole_words: bool = False
    adds_bos: bool = False  # This is the default, for a file without `add_bos_token`.


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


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
            ("llama-bpe llama3 llama-v3 falcon3", PreTokenizer(_by_letters("{1,3}"), True, True)),
            ("dbrx smaug-bpe", PreTokenizer(_by_letters("{1,3}"))),
            ("qwen2 deepseek-r1-qwen", PreTokenizer(_by_letters(""))),
            ("qwen35", PreTokenizer(_by_letters("", r"\p{L}\p{M}"))),
            ("seed-coder", PreTokenizer(_by_letters("", after_marks=""))),
            ("tekken pixtral", PreTokenizer(_by_case(""), True, True)),
            ("gpt-4o", PreTokenizer(_by_case("{1,3}", f"(?:{_SUFFIX})?"))),
        )
        for name in names.split()
    }
)


def bpe_tokenizer(
    pieces: Sequence[str], merges: Sequence[str], pre: str, whole: Collection[str], stripping: Collection[str]
) -> FastTokenizer:
    """`whole` pieces are found in a text before it is cut, and those in `stripping` take the spaces after them."""
    tokens, way = {piece: token for token, piece in enumerate(pieces)}, PRE_TOKENIZERS[pre]
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in dict.fromkeys(merges))]
    pairs = [(left, right) for left, right in pairs if left in tokens and right in tokens and left + right in tokens]
    tokenizer = Tokenizer(models.BPE(tokens, pairs, ignore_merges=way.prefers_whole_words))
    lacking = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - tokens.keys())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in way.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            # Nothing merges across a byte that has no token.
            *[pre_tokenizers.Split(Regex("|".join(rf"\x{{{ord(c):x}}}" for c in lacking)), "removed")] * bool(lacking),
        ]
    )
    tokenizer.add_tokens([AddedToken(piece, rstrip=piece in stripping, normalized=False) for piece in whole])
    return FastTokenizer(tokenizer.to_str())
