"""Decodes the JSON body of a request from UTF-8, UTF-16 or UTF-32."""

import json

from modules.errors import BadRequest


def decode_json_body(data: bytes | bytearray) -> str:
    """Decodes as `json.loads` does when it is given bytes, so that the text can be measured before it is parsed."""
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError as error:
        problem = f"is not valid {error.encoding.upper()} near byte {error.start} ({error.reason})"
        raise BadRequest("body", f"{problem}; the encoding of JSON is UTF-8, UTF-16 or UTF-32") from None
