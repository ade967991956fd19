"""The loader around the fused step: it reads the model's shape and keeps the cache's pages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from modules.loaders.contract import Feed, Loader, Logits, ModelInfo
from modules.loaders.fused import step
from modules.loaders.fused.layout import PAGE, Batch, Scratch
from modules.loaders.fused.model import FusedModel
from modules.loaders.fused.packing import padded
from modules.loaders.fused.rope import cos_sin_table
from modules.loaders.fused.tiles import ELEMENT_BYTES
from modules.loaders.options import LoadOptions
from modules.native.memory import aligned_bytes
from modules.native.work_queue import new_work_queue

_ATTENTION_ROWS = 24
_SKEW = 16  # floats added to a row, so that rows do not all compete for one set of the cache


def _floats(*shape: int) -> NDArray[np.float32]:
    return aligned_bytes(4 * int(np.prod(shape))).view(np.float32).reshape(shape)


class _Page:
    """Sequences share pages, and copy a shared one before they write to it."""

    def __init__(self, size: int, original: "_Page | None" = None) -> None:
        self.data = aligned_bytes(size)
        self.address: int = self.data.ctypes.data
        self.shared = False
        if original is not None:
            self.data[:] = original.data


class FusedLoader(Loader):
    def __init__(self, fused: FusedModel, info: ModelInfo, options: LoadOptions) -> None:
        self.info, self._fused, self._threads = info, fused, options.thread_count
        self._model = model = fused.arguments
        self._cos_sin = cos_sin_table(fused.spec.rope, model.head_size, info.context_size + 1)
        token_bytes = fused.spec.kv.token_bytes(ELEMENT_BYTES[model.cache_kind])
        self._page_bytes = PAGE * token_bytes
        self.cache_tokens = options.cache_tokens(info.context_size, token_bytes)
        self._pages: dict[int, list[_Page]] = {}
        self._group_tokens = max(_ATTENTION_ROWS // (model.heads // model.kv_heads), 1)
        self._scratch = self._new_scratch(self.prefill_chunk)
        self._logits = _floats(0, int(model.matrices[-1]["outputs"]))

    def forward(self, feeds: Sequence[Feed]) -> Logits:
        tokens: list[int] = []
        positions: list[int] = []
        first_pages: list[int] = []
        addresses: list[int] = []
        groups: list[tuple[int, int]] = []
        logit_rows: list[int] = []
        for feed in feeds:
            count, most = len(feed.tokens), self._group_tokens
            groups += [(len(tokens) + first, min(most, count - first)) for first in range(0, count, most)]
            tokens += feed.tokens
            positions += range(feed.start, feed.start + count)
            first_pages += [len(addresses)] * count
            addresses += [page.address for page in self._writable_pages(feed)]
            logit_rows += range(len(tokens) - feed.rows, len(tokens))
        if len(tokens) > len(self._scratch.delta):
            self._scratch = self._new_scratch(padded(len(tokens)))
        if len(logit_rows) > len(self._logits):
            self._logits = _floats(len(logit_rows), self._logits.shape[1])
        batch = Batch(
            hidden=self._fused.embeddings[tokens].float().numpy() * self._fused.spec.embedding_scale,
            positions=np.array(positions, np.int64),
            cos_sin=self._cos_sin[positions],  # also refuses a position that the scratch space has no room for
            first_pages=np.array(first_pages, np.int64),
            pages=np.array(addresses, np.int64),
            groups=np.array(groups, np.int64),
            logit_rows=np.array(logit_rows, np.int64),
            logits=self._logits,
        )
        queue = new_work_queue(step.phase_count(len(self._model.windows)))
        step.forward(self._model, batch, self._scratch, queue, self._threads)
        logits = self._logits[: len(logit_rows), : len(self.info.vocabulary)]
        if self._fused.spec.logit_divisor != 1:
            logits /= self._fused.spec.logit_divisor
        return logits

    def truncate(self, sequence: int, length: int) -> int:
        del self._pages.setdefault(sequence, [])[-(-length // PAGE) :]
        return length

    def copy(self, source: int, target: int, length: int) -> int:
        self._pages[target] = self._pages[source][: -(-length // PAGE)]
        for page in self._pages[target]:
            page.shared = True
        return length

    def release(self, sequence: int) -> None:
        self._pages.pop(sequence, None)

    def _writable_pages(self, feed: Feed) -> list[_Page]:
        pages, first = self._pages.setdefault(feed.sequence, []), feed.start // PAGE
        if first < len(pages) and pages[first].shared:
            pages[first] = _Page(self._page_bytes, pages[first])
        while len(pages) * PAGE < feed.start + len(feed.tokens):
            pages.append(_Page(self._page_bytes))
        return pages

    def _new_scratch(self, tokens: int) -> Scratch:
        model, layers = self._model, self._model.matrices[:-1]
        rows = self._group_tokens * (model.heads // model.kv_heads)
        return Scratch(
            activations=_floats(tokens, int(layers["depth"].max()) + _SKEW).view(np.uint8),
            wide=_floats(tokens, 3 * int(layers["outputs"].max()) + _SKEW),
            delta=_floats(tokens, model.norms.shape[1] + _SKEW),
            heads=_floats(self._threads, rows, model.head_size),
            scores=_floats(self._threads, rows, padded(len(self._cos_sin)) + _SKEW),
        )
