"""Places in a text as JavaScript counts them, in UTF-16's units."""


def units(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2


def place(text: str, count: int) -> int:
    """In characters, after so many units."""
    if text.isascii():
        return min(count, len(text))
    return len(text.encode("utf-16-le")[: 2 * count].decode("utf-16-le", "ignore"))
