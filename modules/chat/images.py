"""An image in a chat. In a message's text a mark stands for it, so that all else can treat the message as text."""

import re
from dataclasses import dataclass, field

MOST_IMAGES = 64  # in a prompt
MARK = re.compile("\ufffc[0-9]{39}\ufffc")

Size = tuple[int, int]


def mark_of(digest: str) -> str:
    """It has no letters, whose case an extension might change."""
    return f"\ufffc{int(digest, 16):039}\ufffc"


@dataclass(frozen=True)
class Image:
    """It has been decoded once without harm."""

    digest: str
    size: Size  # when it is upright
    media_type: str
    data: bytes = field(compare=False, repr=False)

    @property
    def mark(self) -> str:
        return mark_of(self.digest)
