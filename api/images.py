"""From a request's data URLs to images."""

import binascii
import re

from api.schemas import ImageUrl
from modules.chat.images import MOST_IMAGES, Image
from modules.errors import BadRequest
from modules.router.images import ImageReader


class RequestImages:
    def __init__(self, reader: ImageReader) -> None:
        self._reader, self._count = reader, 0
        self.by_mark: dict[str, Image] = {}

    def text_of(self, parts: list[str | ImageUrl]) -> str:
        """A line break goes between two texts."""
        pieces = []
        for before, part in zip([None, *parts], parts, strict=False):
            pieces.append("\n" * isinstance(before, str) + part if isinstance(part, str) else self._read(part.url).mark)
        return "".join(pieces)

    def _read(self, url: str) -> Image:
        self._count += 1
        if self._count > MOST_IMAGES:
            raise BadRequest("messages", f"has more than the limit of {MOST_IMAGES} images")
        try:
            image = self._reader.read(_data_of(url), "messages")
        except BadRequest as error:
            raise BadRequest("messages", f"image {self._count} {error.problem}", error.code) from None
        self.by_mark[image.mark] = image
        return image


def _data_of(url: str) -> bytes:
    if not (head := re.match(r"\s*data:[^,]{0,200};base64,", url, re.IGNORECASE)):
        problem = "should be a data URL, as in data:image/png;base64,...; the server fetches no URL"
        raise BadRequest("messages", problem, "invalid_image_url")
    try:
        return binascii.a2b_base64(url[head.end() :] + "==")
    except ValueError:
        raise BadRequest("messages", "is not valid base64", "invalid_image") from None
