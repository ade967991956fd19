"""Removes the metadata from an image file without decoding its pixels, so that they stay exactly as they are.

Each format has a list of the parts that are needed to show the picture. Every other part goes, whether it is known or
not, and so does whatever follows the picture's end.
"""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from typing import Any

import PIL.Image
from PIL import PngImagePlugin
from PIL.ExifTags import Base

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_PNG_KEPT = b"IHDR PLTE IDAT IEND tRNS bKGD sBIT gAMA cHRM sRGB iCCP cICP mDCV cLLI acTL fcTL fdAT"
_PNG_ORIENTING_TEXTS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0")
_WEBP_KEPT = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ICCP", b"ANIM", b"ANMF")
_WEBP_HAS_EXIF, _WEBP_HAS_XMP = 0x08, 0x04
# These blocks hold a frame's timing and transparency, the loop count, and the colour profile.
_GIF_KEPT = (b"\x21\xf9", b"\x21\xff\x0bNETSCAPE2.0", b"\x21\xff\x0bICCRGBG1012")
_GIF_BLOCK = re.compile(rb"[,!;]")
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_APP0, _APP1, _APP2, _APP14, _START_OF_SCAN, _END_OF_IMAGE = 0xE0, 0xE1, 0xE2, 0xEE, 0xDA, 0xD9
_EXIF_HEAD = b"Exif\0\0"


def format_of(data: bytes) -> str | None:
    """Returns Pillow's name for the format, judged by the file's first bytes."""
    signatures = (
        rb"(?P<PNG>\x89PNG)|(?P<JPEG>\xff\xd8\xff)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)|(?P<BMP>BM....\0{4})"
    )
    found = re.match(signatures, data, re.DOTALL)
    return found.lastgroup if found else None


def without_metadata(data: bytes) -> bytes:
    """Returns the file without metadata, except for its colour profile and, if it is rotated, its orientation tag.

    It runs no native decoder and raises nothing: a damaged file stays damaged, and another format is returned as it is.
    """
    strippers = {"PNG": _png, "JPEG": _jpeg, "WEBP": _webp, "GIF": _gif, "BMP": _bmp}
    kind = format_of(data)
    return strippers[kind](data) if kind else data


def _orientation_only(info: dict[str, Any]) -> bytes:
    """Returns EXIF data with only the orientation from `info`, or no bytes if the picture is upright."""
    holder, exif = PIL.Image.new("1", (1, 1)), PIL.Image.Exif()
    holder.info.update(info)
    with contextlib.suppress(Exception):  # Pillow raises many kinds of error for damaged EXIF.
        if (orientation := holder.getexif().get(Base.Orientation, 1)) in range(2, 9):
            exif[Base.Orientation] = int(orientation)
    return exif.tobytes().removeprefix(_EXIF_HEAD) if exif else b""


def _jpeg(data: bytes) -> bytes:
    """Strips a JPEG. The output ends with the first picture, without an MPO's others or a motion photo's video."""
    kept, info, at, is_in_scan = list[bytes](), dict[str, bytes](), 2, False
    while marker := _JPEG_MARKER.search(data, at):
        start, kind = marker.start(), marker[0][1]
        if is_in_scan:
            kept.append(data[at:start])
        if kind == _END_OF_IMAGE:
            kept.append(marker[0])
            break
        at = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        content, is_in_scan = data[start + 4 : at], kind == _START_OF_SCAN
        if kind < _APP0 or (kind == _APP2 and content.startswith(b"ICC_PROFILE\0")):
            kept.append(data[start:at])
        elif kind == _APP0 and content.startswith(b"JFIF\0"):
            kept.append(_jpeg_segment(kind, content[:12].ljust(14, b"\0")))  # This drops the JFIF thumbnail.
        elif kind == _APP14 and content.startswith(b"Adobe"):  # Adobe's segment says how colours are encoded.
            kept.append(_jpeg_segment(kind, content[:12]))
        elif kind == _APP1:
            info.setdefault("exif" if content.startswith(_EXIF_HEAD) else "xmp", content)
    else:
        kept.append(data[at:] if is_in_scan else b"")
    if exif := _orientation_only(info):
        has_jfif = bool(kept) and kept[0].startswith(b"\xff\xe0")
        kept.insert(has_jfif, _jpeg_segment(_APP1, _EXIF_HEAD + exif))
    return b"".join([data[:2], *kept])


def _jpeg_segment(kind: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, kind, len(content) + 2) + content


def png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields each chunk's type and content, up to IEND or to where the file is cut short."""
    at, kind = len(PNG_SIGNATURE), b""
    while kind != b"IEND" and at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        yield kind, data[at + 8 : at + 8 + length]
        at += length + 12


def png_of(chunks: list[tuple[bytes, bytes]]) -> bytes:
    (output := io.BytesIO()).write(PNG_SIGNATURE)
    for chunk in chunks:
        PngImagePlugin.putchunk(output, *chunk)
    return output.getvalue()


def _png(data: bytes) -> bytes:
    kept, info, kept_kinds = [], dict[Any, Any](), _PNG_KEPT.split()
    for kind, content in png_chunks(data):
        if kind in kept_kinds:
            kept.append((kind, content))
        elif kind == b"eXIf" or (kind in (b"tEXt", b"zTXt", b"iTXt") and content.startswith(_PNG_ORIENTING_TEXTS)):
            with contextlib.suppress(ValueError, SyntaxError):
                (stream := PngImagePlugin.PngStream(io.BytesIO(content))).call(kind, 0, len(content))
                info |= stream.im_info
    if exif := _orientation_only(info):
        kept.insert(1, (b"eXIf", exif))
    return png_of(kept)


def _webp(data: bytes) -> bytes:
    kept, info = [], {}
    at, end = 12, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while at + 8 <= end:
        kind, length = struct.unpack_from("<4sI", data, at)
        if kind in _WEBP_KEPT:
            kept.append(data[at : at + 8 + length + length % 2])
        elif kind in (b"EXIF", b"XMP "):
            info[kind.decode().strip().lower()] = data[at + 8 : at + 8 + length]
        at += 8 + length + length % 2
    if kept and (header := kept[0]).startswith(b"VP8X") and len(header) > 8:
        flags = header[8] & ~(_WEBP_HAS_EXIF | _WEBP_HAS_XMP)
        if at == end and (exif := _orientation_only(info)):
            kept.append(struct.pack("<4sI", b"EXIF", len(exif)) + exif)
            flags |= _WEBP_HAS_EXIF
        kept[0] = header[:8] + bytes([flags]) + header[9:]
    return b"".join([struct.pack("<4sI4s", b"RIFF", 4 + sum(map(len, kept)), b"WEBP"), *kept])


def _gif(data: bytes) -> bytes:
    def palette_size(flags_at: int) -> int:
        flags = int.from_bytes(data[flags_at : flags_at + 1])
        return 3 * (2 << (flags & 7)) if flags & 0x80 else 0

    at = 13 + palette_size(10)
    kept = [data[:at]]
    # A comma begins a frame, an exclamation mark begins an extension, and a semicolon ends the file.
    while (block := _GIF_BLOCK.search(data, at)) and block[0] != b";":
        start, is_frame = block.start(), block[0] == b","
        at = start + (11 + palette_size(start + 9) if is_frame else 2)
        while at < len(data) and data[at]:
            at += 1 + data[at]
        at += 1
        if is_frame or data.startswith(_GIF_KEPT, start):
            kept.append(data[start:at])
    return b"".join([*kept, b";" if block else b""])


def _bmp(data: bytes) -> bytes:
    """Strips a BMP. The format has no metadata, so only data after the pixels and the colour profile is removed."""
    header = data[:138].ljust(138, b"\0")
    start, header_size, width, height, _, bits, compression, size = struct.unpack_from("<IIiiHHII", header, 10)
    if header_size == 12:  # The oldest header version has 16-bit fields.
        (width, height, _, bits), compression = struct.unpack_from("<4H", header, 18), 0
    if compression in (0, 3):
        size = (width * bits + 31) // 32 * 4 * abs(height)
    profile_end = 14 + sum(struct.unpack_from("<II", header, 126)) if header_size == 124 else 0
    return data[: max(start + size, profile_end)] if start >= 14 + header_size and size > 0 else data
