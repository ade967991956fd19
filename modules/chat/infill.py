"""The fill-in-the-middle (FIM) tokens of the models that have them."""

from typing import NamedTuple

from modules.text.vocabulary import Vocabulary


class Infill(NamedTuple):
    """A FIM prompt is `prefix`, the text before the gap, `suffix`, the text after the gap, and `middle`."""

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
    """Returns the tokens that the model may write instead of its end token once the gap is filled."""
    return [name for name in _ENDS if len(vocabulary.encode_inside(name)) == 1]


def infill_tokens(vocabulary: Vocabulary) -> Infill | None:
    return next((each for each in _KNOWN if all(len(vocabulary.encode_inside(name)) == 1 for name in each)), None)
