"""Converts between Python's string offsets and JavaScript's, which count UTF-16 code units."""


def units(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2


def place(text: str, count: int) -> int:
    """Converts an offset in UTF-16 code units to an offset in characters."""
    if text.isascii():
        return min(count, len(text))
    return len(text.encode("utf-16-le")[: 2 * count].decode("utf-16-le", "ignore"))
