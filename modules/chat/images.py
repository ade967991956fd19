"""An image in a chat. A placeholder stands for it in the message, so that other code can treat messages as text."""

import re
from dataclasses import dataclass, field

MOST_IMAGES = 64  # The limit applies to one prompt.
MARK = re.compile("\ufffc[0-9]{39}\ufffc")

Size = tuple[int, int]


def mark_of(digest: str) -> str:
    """Returns an image's placeholder. It has only digits, because an extension might change the case of letters."""
    return f"\ufffc{int(digest, 16):039}\ufffc"


@dataclass(frozen=True)
class Image:
    """An image file that has already been decoded once, and so is safe to decode again."""

    digest: str
    size: Size  # The size is that of the upright picture.
    media_type: str
    data: bytes = field(compare=False, repr=False)

    @property
    def mark(self) -> str:
        return mark_of(self.digest)
