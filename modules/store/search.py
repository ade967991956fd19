"""Finds chats and notebooks by their words, in any version and attachment."""

from typing import NamedTuple

import regex

from modules.store.documents import Documents

# FTS5 takes a run of letters for one word. In these scripts each character is made a word, and a word a phrase.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]")
_GAP, _MARK = "\u200b", "\x01"


class Found(NamedTuple):
    id: int
    title: str
    passage: list[str]  # every second part is a match


def _spaced(text: str) -> str:
    return _UNSPACED.sub(rf"{_GAP}\g<0>{_GAP}", text.replace(_MARK, " ").replace("\0", " "))


def search(documents: Documents, words: str, limit: int) -> list[Found]:
    """Those that have all the words, or words that begin so. The newest first."""
    database = documents.database
    for (number,) in database.rows(
        "SELECT id FROM documents WHERE kind = ? AND NOT is_indexed AND NOT deleted", documents.kind
    ):
        _index(documents, number)
    query = " ".join('"{}"*'.format(_spaced(word).replace('"', '""')) for word in words.split())
    rows = database.rows(
        "SELECT id, documents.title, snippet(search, 1, ?1, ?1, '…', 24)"
        " FROM search JOIN documents ON id = search.rowid"
        " WHERE search MATCH ?2 AND kind = ?3 AND NOT deleted ORDER BY updated DESC LIMIT ?4",
        *(_MARK, query, documents.kind, limit),
    )
    return [Found(number, title, passage.replace(_GAP, "").split(_MARK)) for number, title, passage in rows]


def _index(documents: Documents, number: int) -> None:
    """Only when somebody searches, so that writing costs nothing."""
    with documents.database.transaction():
        document = documents.get(number)
        texts = map(_spaced, (document.title, documents.searchable_text(document)))
        documents.database.write("INSERT OR REPLACE INTO search (rowid, title, body) VALUES (?, ?, ?)", number, *texts)
        documents.database.write("UPDATE documents SET is_indexed = 1 WHERE id = ?", number)
