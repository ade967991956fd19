"""What the engine asks of a model's image encoder, and where images lie among the tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.chat.images import Image, Size

# Features have a row for each token. A row holds the embedding, and then any vectors to add after the first layers.
Features = NDArray[np.float32]

MOST_TILE_TOKENS = 1280  # for encoders whose tokens grow with the image


class Tile(NamedTuple):
    """A part of an image that is encoded by itself, and becomes a run of tokens."""

    length: int
    advance: int  # the RoPE positions that the tile takes, which with M-RoPE are fewer than its tokens
    columns: int = 0  # the width of the tile's grid with M-RoPE, and otherwise 0
    is_bidirectional: bool = False
    is_whole: bool = False  # whether the tile must be fed in one step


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
    """Returns the RoPE position of the token at `index`, which must be text or the first of a tile."""
    return index - sum(span.tile.length - span.tile.advance for span in spans if span.end <= index)


class Vision(ABC):
    """An image encoder, which loads its weights at their first use. It is called from one background thread."""

    @abstractmethod
    def layout(self, size: Size) -> ImageLayout: ...

    @abstractmethod
    def encode(self, image: Image, index: int) -> Features:
        """Returns the features of the image's tile with this index."""
