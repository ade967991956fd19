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

MOST_PIXELS = 300_000_000

_LONGEST_SIDE = 2048  # no model looks closer
_LARGEST_LOSSLESS = 2 << 20  # bytes
_LARGEST_JPEG = 8 << 20  # bytes; Tiller's own are smaller, so none of them is encoded twice


class BadImage(Exception):
    """Its message goes on from the image's name."""


def is_image(data: bytes) -> bool:
    """By its first bytes."""
    return format_of(data) is not None


def open_picture(data: bytes, kind: str) -> PIL.Image.Image:
    """Reads the header alone. `PIL.Image.open` has a limit of its own, which the largest photos of phones exceed."""
    PIL.Image.init()
    picture = PIL.Image.OPEN[kind][0](io.BytesIO(data), "")
    if picture.width * picture.height > MOST_PIXELS:
        raise BadImage(f"has {picture.width} by {picture.height} pixels, and the limit is {MOST_PIXELS:,} pixels")
    return picture


def as_shown(picture: PIL.Image.Image, longest_side: int) -> PIL.Image.Image:
    """The picture upright, in sRGB, with no metadata and no larger than that. Its mode is RGB or RGBA."""
    picture.draft(None, (longest_side, longest_side))
    picture.getexif()  # a PNG's may come after its pixels, and the copies below have only what was read
    profile, mode = picture.info.get("icc_profile"), "RGBA" if picture.has_transparency_data else "RGB"
    if picture.mode.startswith("I"):  # 16 bits of grey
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
    """The image comes back upright and without metadata, and a large one smaller. Reading that again changes nothing.

    Decoders can crash, so this belongs in a sandbox.
    """
    if (kind := format_of(data)) is None:
        raise BadImage("is not a PNG, JPEG, WebP, GIF or BMP image")
    data = without_metadata(data)
    try:
        picture = open_picture(data, kind)
        is_large, is_turned = max(picture.size) > _LONGEST_SIDE, Base.Orientation in picture.getexif()
        picture = as_shown(picture, _LONGEST_SIDE)
    except PIL.Image.DecompressionBombError:
        raise BadImage(f"is too large for a {kind} image") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadImage("is damaged or cut short") from None
    if is_turned and not is_large and kind != "JPEG":  # browsers do not obey the tag in every format
        data, is_turned = encoded(picture, kind := "PNG"), False
    if is_large or is_turned or len(data) > (_LARGEST_JPEG if kind == "JPEG" else _LARGEST_LOSSLESS):
        data = encoded(_on_white(picture), kind := "JPEG", quality=92)
    return Image(hashlib.sha256(data).hexdigest()[:32], picture.size, f"image/{kind.lower()}", data)


def encoded(picture: PIL.Image.Image, kind: str, **options: object) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _on_white(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode == "RGB":
        return picture
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
