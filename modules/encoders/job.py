"""What an embedder or a reranker is asked to encode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["embedding", "rerank"]


@dataclass(frozen=True)
class Job:
    field: str  # the request's field that held the texts, for error messages
    texts: Sequence[str | list[int]]
    query: str | None = None  # A reranker pairs the query with each text.
    truncates: bool = False
    dimensions: int | None = None
