"""Reads the images and documents that a request holds in base64."""

import base64
import binascii
import re
import string

from api.large_bodies import LARGEST_FILE, file_too_large
from api.schemas import File, ImageUrl
from modules.chat.image_files import is_image
from modules.chat.images import MOST_IMAGES, Image
from modules.errors import BadRequest, StorageError
from modules.services import Services
from modules.store.attachments import LONGEST_TEXT

MOST_DOCUMENTS = 64

_DATA_URL = re.compile(r"\s{0,200}data:[^,]{0,200};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/-_".encode()))
_CHUNK_SIZE = 1 << 20


class RequestFiles:
    """Decodes one request's images and documents, and enforces the limits on their number and size."""

    def __init__(self, services: Services) -> None:
        self._image_reader, self._uploads = services.router.images, services.uploads
        self._image_count = self._document_count = self._characters = 0
        self._read: dict[str, Image | str] = {}
        self.images: dict[str, Image] = {}  # The key is the placeholder that stands for the image in the text.
        self.warnings: list[str] = []

    def text_of(self, parts: list[str | ImageUrl | File]) -> str:
        """Joins a message's parts. A line break separates two texts, and a document counts as a text."""
        pieces, follows_text = [], False
        for part in parts:
            content = part if isinstance(part, str) else self._content_of(part)
            pieces.append(content.mark if isinstance(content, Image) else "\n" * follows_text + content)
            follows_text = isinstance(content, str)
        return "".join(pieces)

    def decoded_content(self, encoded: str) -> Image | str | None:
        """Returns the image or the document text that was decoded from a part's `url` or `file_data`."""
        return self._read.get(encoded)

    def _content_of(self, part: ImageUrl | File) -> Image | str:
        content: Image | str
        if isinstance(part, ImageUrl):
            if not _DATA_URL.match(encoded := part.url):
                advice = "should be a data URL, as in data:image/png;base64,...; the server fetches no URL"
                raise BadRequest("messages", f"image {self._image_count + 1} {advice}", "invalid_image_url")
            content = self._image(_decoded(encoded, f"image {self._image_count + 1}", "invalid_image"))
        else:
            name = (part.filename or f"document {self._document_count + 1}")[:200]
            if not (encoded := part.file_data or ""):
                advice = "should be sent in base64; the server keeps no files and fetches no URL"
                raise BadRequest("messages", f"{name} {advice}", "invalid_file")
            data = _decoded(encoded, name, "invalid_file")
            content = self._image(data) if is_image(data) else self._document(data, name)
        self._read[encoded] = content
        return content

    def _image(self, data: bytes) -> Image:
        self._image_count += 1
        if self._image_count > MOST_IMAGES:
            raise BadRequest("messages", f"has more than the limit of {MOST_IMAGES} images")
        try:
            image = self._image_reader.read(data, "messages")
        except BadRequest as error:
            raise BadRequest("messages", f"image {self._image_count} {error.problem}", error.code) from None
        self.images[image.mark] = image
        return image

    def _document(self, data: bytes, name: str) -> str:
        self._document_count += 1
        if self._document_count > MOST_DOCUMENTS:
            raise BadRequest("messages", f"has more than the limit of {MOST_DOCUMENTS} documents")
        try:
            attachment, warnings = self._uploads.read_attachment(data, name)
        except StorageError as error:
            raise BadRequest("messages", str(error), "invalid_file") from None
        self._characters += len(attachment.text)
        if self._characters > LONGEST_TEXT:
            raise BadRequest("messages", f"has documents with more than the limit of {LONGEST_TEXT:,} characters")
        self.warnings += warnings
        return attachment.in_prompt.removesuffix("\n")


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"


def _decoded(encoded: str, name: str, code: str) -> bytes:
    """Decodes a data URL or bare base64. It works in chunks, because decoding blocks every other thread."""
    head, pieces, rest = _DATA_URL.match(encoded), [], b""
    try:
        for start in range(head.end() if head else 0, len(encoded), _CHUNK_SIZE):
            rest += encoded[start : start + _CHUNK_SIZE].encode("ascii").translate(_FROM_URL_SAFE, _NOT_BASE64)
            whole = len(rest) - len(rest) % 4
            pieces.append(binascii.a2b_base64(rest[:whole]))
            rest = rest[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=="))
    except ValueError:
        raise BadRequest("messages", f"{name} is not valid base64", code) from None
    if sum(map(len, pieces)) > LARGEST_FILE:
        raise file_too_large("messages")
    return b"".join(pieces)
