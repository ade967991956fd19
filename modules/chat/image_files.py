"""Decodes image files."""

import hashlib
import io
import re

import PIL.Image
import PIL.ImageOps

from modules.chat.images import Image

MOST_PIXELS = 50_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_LONGEST_SIDE = 2048  # no model looks closer
_LARGEST_LOSSLESS = 2 << 20  # bytes


class BadImage(Exception):
    """Its message goes on from the image's name."""


def pixels(image: Image) -> PIL.Image.Image:
    return _upright_rgb(PIL.Image.open(io.BytesIO(image.data), formats=_FORMATS))


def _upright_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # 16 bits of grey
        picture = picture.point(lambda value: value / 257)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def is_image(data: bytes) -> bool:
    """By its first bytes."""
    return bool(re.match(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a|BM....\0\0\0\0", data, re.DOTALL))


def read_image(data: bytes) -> Image:
    """A large one comes back smaller. Decoders can crash, so this belongs in a sandbox."""
    too_large = f"the limit is {MOST_PIXELS:,} pixels"
    if not is_image(data):
        raise BadImage("is not a PNG, JPEG, WebP, GIF or BMP image")
    try:
        picture: PIL.Image.Image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        kind = "jpeg" if picture.format == "MPO" else str(picture.format).lower()
        if picture.width * picture.height > MOST_PIXELS:
            raise BadImage(f"has {picture.width} by {picture.height} pixels, and {too_large}")
        is_large = max(picture.size) > _LONGEST_SIDE or (len(data) > _LARGEST_LOSSLESS and kind != "jpeg")
        picture.draft("RGB", (_LONGEST_SIDE,) * 2 if is_large else None)
        picture = _upright_rgb(picture)
    except PIL.Image.DecompressionBombError:
        raise BadImage(f"is too large; {too_large}") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadImage("is damaged or cut short") from None
    if is_large:
        picture.thumbnail((_LONGEST_SIDE,) * 2)
        picture.save(smaller := io.BytesIO(), kind := "jpeg", quality=92)
        data = smaller.getvalue()
    return Image(hashlib.sha256(data).hexdigest()[:32], picture.size, f"image/{kind}", data)
