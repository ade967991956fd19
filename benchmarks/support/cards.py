"""Builds files in the formats that other apps write."""

import base64
import io
import json
from collections.abc import Iterable
from typing import Any

from PIL import Image, PngImagePlugin

ORLA = {"spec": "chara_card_v2", "data": {"name": "Orla", "first_mes": "Mind the step."}}
SILLYTAVERN_CHAT = [
    {"user_name": "Finn", "character_name": "Orla", "chat_metadata": {"note": "kept"}},
    {"name": "Finn", "is_user": True, "mes": "Any boats?", "send_date": "May 1"},
    {"name": "Orla", "is_user": False, "mes": "Not tonight.", "swipes": ["No.", "Not tonight."], "swipe_id": 1},
]


def json_lines(entries: Iterable[object], **options: Any) -> str:
    return "\n".join(json.dumps(entry, **options) for entry in entries)


def png_card(card: object, key: str = "chara") -> bytes:
    info, output = PngImagePlugin.PngInfo(), io.BytesIO()
    info.add_text(key, base64.b64encode(json.dumps(card).encode()).decode())
    Image.new("RGB", (4, 4), "teal").save(output, "PNG", pnginfo=info)
    return output.getvalue()


def pdf(*texts: str, padding: bytes = b"") -> bytes:
    """Returns a PDF with a page for each text."""
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def names(**entries: str | DictionaryObject) -> DictionaryObject:
        return DictionaryObject(
            {NameObject(f"/{k}"): NameObject(v) if isinstance(v, str) else v for k, v in entries.items()}
        )

    writer, output = PdfWriter(), io.BytesIO()
    for text in texts:
        page, stream = writer.add_blank_page(200, 200), DecodedStreamObject()
        stream.set_data(f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET".encode())
        font = names(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
        page.update(names(Resources=names(Font=names(F1=font))))
        page.replace_contents(stream)  # type: ignore[arg-type]  # pypdf's annotation leaves out decoded streams.
    writer.add_attachment("padding", padding)
    writer.write(output)
    return output.getvalue()


def world_info(*entries: dict[str, Any]) -> dict[str, Any]:
    """Returns a lorebook whose entries have every field that SillyTavern writes for a new entry."""
    usual: dict[str, Any] = {"key": [], "keysecondary": [], "comment": "", "content": ""}
    usual |= {"constant": False, "vectorized": False}
    usual |= {"selective": True, "selectiveLogic": 0, "addMemo": True, "order": 100, "position": 0, "disable": False}
    usual |= {"excludeRecursion": False, "preventRecursion": False, "delayUntilRecursion": False, "probability": 100}
    usual |= {"useProbability": True, "depth": 4, "group": "", "groupOverride": False, "groupWeight": 100}
    usual |= dict.fromkeys(("scanDepth", "caseSensitive", "matchWholeWords", "useGroupScoring", "role"))
    usual |= {"automationId": "", "sticky": 0, "cooldown": 0, "delay": 0}
    return {"entries": {str(n): usual | {"uid": n, "displayIndex": n} | entry for n, entry in enumerate(entries)}}
