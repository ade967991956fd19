"""What the engine asks of a model's image encoder, and where images lie among the tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.chat.images import Image, Size

Features = NDArray[np.float32]  # [tokens, hidden]: embeddings; then, further right, what is added after each layer

MOST_TILE_TOKENS = 1280  # for encoders whose tokens grow with the image


class Tile(NamedTuple):
    """A part of an image that is encoded by itself, and becomes a run of tokens."""

    length: int
    advance: int  # the positions that it takes: with M-RoPE fewer than its tokens
    columns: int = 0  # with M-RoPE
    is_bidirectional: bool = False
    is_whole: bool = False  # it must be fed in one step


class ImageLayout(NamedTuple):
    texts: tuple[str, ...]  # before each tile, and after the last
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class ImageSpan:
    """A tile in a prompt. The tokens there are only placeholders."""

    image: Image
    index: int
    tile: Tile
    start: int

    @property
    def end(self) -> int:
        return self.start + self.tile.length


def rope_position(spans: Sequence[ImageSpan], index: int) -> int:
    """Of the token at that index, which is text or the first of a tile."""
    return index - sum(span.tile.length - span.tile.advance for span in spans if span.end <= index)


class Vision(ABC):
    """It loads its weights at their first use. One thread calls it, beside the one that steps the model."""

    @abstractmethod
    def layout(self, size: Size) -> ImageLayout: ...

    @abstractmethod
    def encode(self, image: Image, index: int) -> Features:
        """That tile."""
