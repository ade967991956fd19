"""Decodes image files."""

import contextlib
import hashlib
import io

import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
from PIL.ExifTags import Base

from modules.chat.image_metadata import format_of, without_metadata
from modules.chat.images import Image

MAX_PIXELS = 300_000_000

_LONGEST_SIDE = 2048  # No model uses a higher resolution.
_LARGEST_LOSSLESS = 2 << 20  # The size is in bytes.
_LARGEST_JPEG = 8 << 20  # Tiller's own JPEGs are smaller than this, so none is encoded twice.


class BadImage(Exception):
    """The message completes a sentence that begins with the image's name."""


def is_image(data: bytes) -> bool:
    """Returns whether the data begins with the signature of a supported image format."""
    return format_of(data) is not None


def open_picture(data: bytes, kind: str) -> PIL.Image.Image:
    """Reads only the header. `PIL.Image.open` is avoided because the largest phone photos exceed its pixel limit."""
    PIL.Image.init()
    picture = PIL.Image.OPEN[kind][0](io.BytesIO(data), "")
    if picture.width * picture.height > MAX_PIXELS:
        raise BadImage(f"has {picture.width} by {picture.height} pixels, and the limit is {MAX_PIXELS:,} pixels")
    return picture


def as_shown(picture: PIL.Image.Image, longest_side: int) -> PIL.Image.Image:
    """Returns the picture upright, in sRGB, without metadata and within `longest_side`. Its mode is RGB or RGBA."""
    picture.draft(None, (longest_side, longest_side))
    picture.getexif()  # Load EXIF before copying the picture, because a PNG may store it after the pixels.
    profile, mode = picture.info.get("icc_profile"), "RGBA" if picture.has_transparency_data else "RGB"
    if picture.mode.startswith("I"):  # These modes hold 16-bit greyscale.
        picture = picture.point(lambda value: value / 257).convert("L")
    if picture.mode != mode and (mode == "RGBA" or picture.mode not in ("L", "CMYK")):
        picture = picture.convert(mode)
    picture.thumbnail((longest_side, longest_side))
    PIL.ImageOps.exif_transpose(picture, in_place=True)
    if profile:
        # Like a browser, this ignores a profile that is damaged or that does not fit the picture.
        with contextlib.suppress(PIL.ImageCms.PyCMSError):
            srgb = PIL.ImageCms.createProfile("sRGB")
            picture = PIL.ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode=mode) or picture
    picture = picture.convert(mode)
    picture.info.clear()
    return picture


def pixels(image: Image) -> PIL.Image.Image:
    return _on_white(as_shown(open_picture(image.data, str(format_of(image.data))), _LONGEST_SIDE))


def read_image(data: bytes) -> Image:
    """Returns the image upright, without metadata, and scaled down if it is large. A second pass changes nothing.

    Decoders can crash, so this belongs in a sandbox.
    """
    if (kind := format_of(data)) is None:
        raise BadImage("is not a PNG, JPEG, WebP, GIF or BMP image")
    data = without_metadata(data)
    try:
        picture = open_picture(data, kind)
        is_large, is_rotated = max(picture.size) > _LONGEST_SIDE, Base.Orientation in picture.getexif()
        picture = as_shown(picture, _LONGEST_SIDE)
    except PIL.Image.DecompressionBombError:
        raise BadImage(f"is too large for a {kind} image") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadImage("is damaged or cut short") from None
    if is_rotated and not is_large and kind != "JPEG":  # Browsers do not obey the orientation tag in every format.
        data, is_rotated = encoded(picture, kind := "PNG"), False
    if is_large or is_rotated or len(data) > (_LARGEST_JPEG if kind == "JPEG" else _LARGEST_LOSSLESS):
        data = encoded(_on_white(picture), kind := "JPEG", quality=92)
    return Image(hashlib.sha256(data).hexdigest()[:32], picture.size, f"image/{kind.lower()}", data)


def encoded(picture: PIL.Image.Image, kind: str, **options: object) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _on_white(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode == "RGB":
        return picture
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
