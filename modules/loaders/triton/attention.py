"""Launches the attention kernels for one step."""

import torch
import triton

from modules.loaders.torch_common.paged_kv import PagedKv
from modules.loaders.triton import attention_kernels as kernels
from modules.loaders.triton.inputs import Shape

LONGEST_SPLIT_FEED = 16  # a token and its draft
_NO_WINDOW = 2**30
_MAX_SPLITS = 32
_ENOUGH_PROGRAMS = 512  # This many programs fill the largest cards a few times over.


class TritonAttention:
    """A few tokens would leave most of a card idle, so their keys are split between programs and merged again."""

    def __init__(self, kv: PagedKv, shape: Shape, array: torch.Tensor, is_old_card: bool = False) -> None:
        """Before Ampere, Triton multiplies without tensor cores, and only small tiles fit the registers."""
        self._kv, self._shape, self._array, self._is_old_card = kv, shape, array, is_old_card
        self._inputs = {array.device: shape.views(array)}

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        cap: float | None,
    ) -> torch.Tensor:
        if query.device not in self._inputs:
            self._inputs[query.device] = self._shape.views(self._array.to(query.device))
        shape, inputs = self._shape, self._inputs[query.device]
        query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value))
        (tokens, heads, key_size), (_, key_heads, value_size) = query.shape, value.shape
        cache = self._kv.stored_like(layer, key.transpose(0, 1), value.transpose(0, 1))
        capacity, group = cache[0].shape[1], heads // key_heads
        out = parts = log_sums = query.new_empty(tokens, heads, value_size)
        is_short = shape.longest_feed <= LONGEST_SPLIT_FEED
        wanted = triton.cdiv(_ENOUGH_PROGRAMS, shape.feeds * key_heads)
        splits = min(wanted, shape.table_width, _MAX_SPLITS) if is_short else 1
        if is_split := splits > 1:
            parts = query.new_empty(tokens, heads, splits, value_size, dtype=torch.float32)
            log_sums = parts.new_empty(tokens, heads, splits)
        keys = 16 if self._is_old_card else 64 if key_size <= 128 else 32
        rows = 16 if is_short else keys
        with torch.cuda.device_of(query):
            new = (key, *key.stride()[:2], value, *value.stride()[:2])
            kernels.store_kv[(tokens,)](*new, *cache, capacity, inputs.slots, key_heads, key_size, value_size)
            kernels.paged_attention[key_heads * splits, triton.cdiv(shape.longest_feed * group, rows), shape.feeds](
                *(query, *query.stride()[:2], *cache, capacity),
                *(inputs.starts, inputs.positions, inputs.tables, shape.table_width),
                *(parts, log_sums, splits, float(scale), window or _NO_WINDOW, float(cap or 0)),
                *(heads, group, key_size, value_size, rows, keys, is_split),
                num_stages=2,
                num_warps=8 if self._is_old_card else 4,
            )
            if is_split:
                merged = (parts, log_sums, splits, inputs.slots, out)
                kernels.merge_splits[(tokens * heads,)](*merged, heads, value_size, _MAX_SPLITS)
        return out
