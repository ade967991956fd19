"""Decodes images in a sandbox, and places their tiles in a prompt."""

import hashlib
import re
import threading
from collections.abc import Mapping, Sequence

from cachetools import LRUCache, cached

from modules.chat.image_files import BadImage, read_image
from modules.chat.images import MARK, MOST_IMAGES, Image, Size
from modules.errors import BadRequest
from modules.loaders.vision import ImageLayout, ImageSpan
from modules.router.sandbox import Sandbox, SandboxFailed

IMAGE_PLACEHOLDER = "[image]"
_REMEMBERED_BYTES = 128 << 20


class ImageReader:
    """Decodes images and caches the latest, since a client sends a chat's images again with each turn."""

    def __init__(self) -> None:
        self._sandbox = Sandbox(read_image, cpu_seconds=30, megabytes=3000)
        latest: LRUCache[bytes, Image] = LRUCache(_REMEMBERED_BYTES, lambda image: len(image.data) + 4096)
        self._read = cached(latest, lambda data: hashlib.sha256(data).digest(), threading.Lock())(
            self._sandbox.__call__
        )

    def read(self, data: bytes, name: str) -> Image:
        """Decodes an image, and blocks meanwhile. A bad image raises a `BadRequest` with `name` as its field."""
        try:
            return self._read(data)
        except BadImage as error:
            raise BadRequest(name, str(error), "invalid_image") from None
        except SandboxFailed as error:
            raise BadRequest(name, f"is damaged or too large: decoding it {error}", "invalid_image") from None


class UnknownSizes(Exception):
    """The prompt has images of sizes whose layouts must first be fetched from the worker."""

    def __init__(self, sizes: set[Size]) -> None:
        self.sizes = sizes


def cannot_see(model: str) -> BadRequest:
    advice = "Load one that can, such as HuggingFaceTB/SmolVLM-256M-Instruct. A GGUF model needs its mmproj file."
    return BadRequest("messages", f"{model} cannot see images. {advice}", "images_not_supported")


def with_tiles(
    pieces: Sequence[str], images: Mapping[str, Image], layouts: Mapping[Size, ImageLayout]
) -> list[str | ImageSpan]:
    """Splits the pieces into texts to tokenise and image tiles. The caller sets each tile's `start`."""
    shown = [images[mark] for piece in pieces for mark in MARK.findall(piece) if mark in images]
    if len(shown) > MOST_IMAGES:
        raise BadRequest("messages", f"has {len(shown)} images, and the limit is {MOST_IMAGES}")
    known = {image.size: layouts.get(image.size) for image in shown}
    if unknown := {size for size, layout in known.items() if layout is None}:
        raise UnknownSizes(unknown)
    parts: list[str | ImageSpan] = []
    for piece in pieces:
        text, *rest = re.split(f"({MARK.pattern})", piece)
        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            if (image := images.get(mark)) is None or (layout := known[image.size]) is None:
                text += IMAGE_PLACEHOLDER + following
                continue
            text = text.removesuffix(" ") + layout.texts[0]  # Chat templates put no space before an image.
            for index, tile in enumerate(layout.tiles):
                parts += [text, ImageSpan(image, index, tile, 0)]
                text = layout.texts[index + 1]
            text += following
        parts.append(text)
    return parts
