"""The text of a file that is attached to a message."""

import io

import pypdf

from modules.errors import StorageError
from modules.store.chats import Attachment
from modules.store.files import decode_text


def read_attachment(data: bytes, name: str) -> Attachment:
    if data.startswith(b"%PDF") or name.lower().endswith(".pdf"):
        try:
            text = "\n\n".join(page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages)
        except Exception as error:  # pypdf has no one error for a damaged file
            raise StorageError(f"{name} is a damaged or locked PDF: {error}") from None
    else:
        text = decode_text(data, name).text
    if not text.strip():
        raise StorageError(f"{name} holds no text. A scanned PDF needs OCR first.")
    return Attachment(name=name, text=text.encode(errors="replace").decode().strip())
