"""No picture that Tiller stores or serves says where it was taken."""

import base64
import io
import json
import random
import struct
import zipfile

import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import PIL.ImageSequence
import pytest
from PIL.ExifTags import GPS, IFD, Base
from PIL.PngImagePlugin import PngInfo

from benchmarks.support.cards import ORLA
from benchmarks.support.pictures import saved
from modules.chat.image_files import BadImage, pixels, read_image
from modules.chat.image_metadata import png_chunks, png_of, without_metadata
from modules.formats import card_files
from tests.support.pages import ask

SECRET = b"Lighthouse Road 9"
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">%b</x:xmpmeta>' % SECRET
RED, BLUE = (200, 0, 0), (0, 0, 200)
KINDS = ["JPEG", "progressive JPEG", "MPO", "PNG", "WEBP", "GIF", "BMP"]


def halves(size=(64, 32)):
    """It is red on the left and blue on the right."""
    picture = PIL.Image.new("RGB", size, RED)
    picture.paste(BLUE, (size[0] // 2, 0, *size))
    return picture


def tagged(kind, orientation=1, size=(64, 32), card=None):
    """The file has the secret in every place that its format has for one, and after its end."""
    picture, exif = halves(size), PIL.Image.Exif()
    exif[Base.Orientation] = orientation
    exif.get_ifd(IFD.GPSInfo)[GPS.GPSMapDatum] = SECRET.decode()
    options = {"exif": exif.tobytes(), "xmp": XMP, "comment": SECRET, "progressive": kind.startswith("progressive")}
    if kind in ("MPO", "GIF", "WEBP"):
        options |= {"save_all": True, "append_images": [picture.rotate(180)], "duration": 70, "loop": 3}
    if kind == "PNG":
        options["pnginfo"] = texts = PngInfo()
        texts.add_text("Comment", SECRET)
        texts.add_itxt("XML:com.adobe.xmp", XMP)
        texts.add(b"prVt", SECRET, after_idat=True)
        if card:
            texts.add_text("chara", base64.b64encode(json.dumps(card).encode()))
    data = saved(picture, kind.split()[-1], **options)
    if data.startswith(b"\xff\xd8"):
        iptc = b"Photoshop 3.0\0" + b"8BIM\x04\x04\0\0" + struct.pack(">I", len(SECRET)) + SECRET + b"\0"
        at = data.index(b"\xff\xdb")
        data = data[:at] + b"\xff\xed" + struct.pack(">H", len(iptc) + 2) + iptc + data[at:]
    return data + SECRET


def opened(data):
    return PIL.Image.open(io.BytesIO(data))


def shown(data):
    frames = [opened(data)] if data.startswith(b"\xff\xd8") else PIL.ImageSequence.Iterator(opened(data))
    return [(PIL.ImageOps.exif_transpose(each).convert("RGBA").tobytes(), each.info.get("duration")) for each in frames]


def is_near(colour, wanted):
    return np.abs(np.subtract(colour[:3], wanted)).max() < 12


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("kind", KINDS)
def test_stripping_changes_no_pixel(kind, orientation):
    data = tagged(kind, orientation)
    stripped = without_metadata(data)
    assert SECRET not in stripped and without_metadata(stripped) == stripped
    assert shown(stripped) == shown(data) and opened(stripped).info.get("loop") == opened(data).info.get("loop")


@pytest.mark.parametrize("size", [(64, 32), (4200, 2100)])
@pytest.mark.parametrize("kind", KINDS[:5])
def test_an_attachment_is_upright_without_tags_and_is_read_again_unchanged(kind, size):
    image = read_image(tagged(kind, 6, size))
    picture = opened(image.data)
    assert SECRET not in image.data and not picture.getexif()
    assert picture.size == image.size and picture.height == 2 * picture.width
    assert is_near(picture.getpixel((2, 2)), RED) and is_near(picture.getpixel((2, picture.height - 2)), BLUE)
    again = read_image(image.data)
    assert (again, again.data) == (image, image.data)


def test_an_orientation_in_xmp_or_after_the_pixels_counts():
    assert read_image(saved(halves(), "JPEG", xmp=b'<x tiff:Orientation="6"/>')).size == (32, 64)
    *chunks, end = png_chunks(tagged("PNG", 6))
    late = png_of([*sorted(chunks, key=lambda chunk: chunk[0] == b"eXIf"), end])
    assert read_image(late).size == opened(card_files.read_picture(late, "a")).size == (32, 64)


@pytest.mark.parametrize("size", [(64, 32), (2100, 1050)])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_colour_profile_is_kept_or_applied(kind, size):
    srgb = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")  # red shows as blue
    data = saved(halves(size), kind, icc_profile=swapped)
    assert opened(without_metadata(data)).info["icc_profile"] == swapped
    assert is_near(pixels(read_image(data)).getpixel((2, 2)), BLUE)
    assert is_near(opened(card_files.read_picture(data, "a")).getpixel((2, 2)), BLUE)


def test_a_cmyk_photo_keeps_its_colours():
    data = saved(halves().convert("CMYK"), "JPEG", comment=SECRET)
    assert b"Adobe" in without_metadata(data) and is_near(pixels(read_image(data)).getpixel((2, 2)), RED)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_refused_or_read_for_good(kind):
    rng, whole = random.Random(0), tagged(kind, 6)
    for _ in range(100):
        at = rng.randrange(len(whole))
        data = whole[:at] + rng.choice([b"", rng.randbytes(1) + whole[at + 1 :]])
        without_metadata(data)
        try:
            image = read_image(data)
        except BadImage:
            continue
        assert read_image(image.data) == image


def test_a_charx_file_loses_its_pictures_metadata():
    assets = {f"assets/{kind}": tagged(kind) for kind in KINDS} | {"assets/AVIF": tagged("AVIF", 6)[: -len(SECRET)]}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path, data in (assets | {"card.json": json.dumps(ORLA)}).items():
            archive.writestr(path, data)
    stored = card_files.parse_card(tagged("JPEG") + packed.getvalue(), "a.charx").archive
    with zipfile.ZipFile(io.BytesIO(stored)) as archive:
        assert SECRET not in stored and not any(SECRET in archive.read(path) for path in assets)
        assert PIL.ImageOps.exif_transpose(opened(archive.read("assets/AVIF"))).size == (32, 64)
    assert (
        card_files.archive_without_metadata(packed.getvalue()) == stored == card_files.archive_without_metadata(stored)
    )


def test_the_page_serves_and_exports_no_tags(site):
    def get(path, **fields):
        return site.http.get(f"/ui/{path}", params=fields).raise_for_status().content

    chat = ask(site, "chat/begin")
    ask(site, "chat/attach", tagged("JPEG", size=(1600, 1200)), id=chat, name="garden.jpg")
    view = ask(site, "chat/view", id=chat)
    ask(site, "chat/send", id=chat, revision=view["revision"], text="Look")
    ask(site, "chat/stop", id=chat)
    digest, exported = view["attachments"][0]["image"], get("chat/export", id=chat, suffix="json")
    served = get("chat/image", digest=digest)
    assert SECRET not in served and base64.b64encode(served) in exported
    copy = ask(site, "chat/import_file", exported, name="chat.json")["id"]
    assert list(json.loads(get("chat/export", id=copy, suffix="json"))["images"]) == [digest]

    card = ask(site, "character/import_file", tagged("PNG", card={"name": "Tagged"}), name="a.png")["id"]
    assert SECRET not in get("character/picture", id=card) + get("character/export", id=card, suffix="png")
    ask(site, "character/set_picture", tagged("JPEG", 6), id=card, name="a.jpg")
    assert SECRET not in (picture := get("character/picture", id=card)) and opened(picture).size == (32, 64)
    ask(site, "character/delete", id=card)
