"""The tokens with which some models fill a gap in a text."""

from typing import NamedTuple

from modules.text.vocabulary import Vocabulary


class Infill(NamedTuple):
    """A prompt is the first, the text before the gap, the second, the text after it, and the third."""

    prefix: str
    suffix: str
    middle: str


_KNOWN = (
    Infill("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    Infill("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    Infill("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    Infill("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    Infill("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)
_ENDS = ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<file_sep>", "<|file_separator|>")


def infill_ends(vocabulary: Vocabulary) -> list[str]:
    """What a model may write after the gap, in the place of its end token."""
    return [name for name in _ENDS if len(vocabulary.encode_inside(name)) == 1]


def infill_tokens(vocabulary: Vocabulary) -> Infill | None:
    return next((each for each in _KNOWN if all(len(vocabulary.encode_inside(name)) == 1 for name in each)), None)
