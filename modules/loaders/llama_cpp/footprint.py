"""How much memory each part of a GGUF model takes in llama.cpp, from the file's header alone."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from modules.models.gguf.header import Metadata, read_tensors
from modules.models.model_files import weight_files
from modules.models.sizes import gguf_trained_length
from modules.models.tensors import Place

BATCH = 512  # llama.cpp aborts the process if a pass has more tokens than this.
EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"
_TABLES = ("token_embd.weight", "per_layer_token_embd.weight")
_CELL_PADDING = 256  # llama.cpp rounds a cache's length up to a multiple of this.
_MIN_LOGIT_ROWS = 128
# Where a file does not say which layers have a sliding window, all but each nth have one.
_WINDOW_PERIODS: Mapping[str, int] = MappingProxyType(
    {"cohere2": 4, "exaone4": 4, "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "olmo2": 4}
)


class LayerFootprint(NamedTuple):
    weight_bytes: int  # without its experts
    expert_bytes: int
    borrowed_bytes: int  # the weights that are copied to a GPU at once during prefill, if the layer is on the CPU
    kv_values: int  # the number of cached values for each token
    has_window: bool
    state_bytes: int  # the size of one sequence's recurrent state
    working_values: int  # the number of activations held at once for each token of a pass


class CacheShape(NamedTuple):
    """The number of tokens and of slots that a llama.cpp context is made for."""

    tokens: int
    slots: int

    @property
    def cells(self) -> int:
        return _padded(self.tokens + BATCH)

    @property
    def sequences(self) -> int:
        """llama.cpp gets one spare sequence, for the keys and values that a context shift is moving."""
        return self.slots + 1

    @property
    def logit_rows(self) -> int:
        """The most rows of logits in one pass. Room for a whole batch's would take 500 MB with a large vocabulary."""
        return max(_MIN_LOGIT_ROWS, self.sequences)

    def window_cells(self, window: int) -> int:
        return min(_padded(window * self.sequences + BATCH), self.cells)


def _padded(cells: int) -> int:
    return cells + -cells % _CELL_PADDING


@dataclass(frozen=True)
class Footprint:
    layers: tuple[LayerFootprint, ...]
    head_bytes: int
    has_own_head: bool  # Without a head of its own, the model has a copy of its embeddings on the GPU.
    total_bytes: int  # the size of all loaded tensors, including the embeddings, which always stay on the CPU
    table_bytes: int  # the embeddings that are only looked up, and so are hardly read from their file
    vocabulary_size: int
    hidden_size: int
    head_size: int
    window: int
    trained_length: int | None
    element_bytes: float  # the size of one element of a key or a value

    def token_bytes(self, in_windows: bool) -> int:
        """Returns the cache bytes for one token, in either the sliding-window layers or the other layers."""
        return int(self.element_bytes * sum(each.kv_values for each in self.layers if each.has_window == in_windows))

    @property
    def state_bytes(self) -> int:
        return sum(layer.state_bytes for layer in self.layers)

    def cache_bytes(self, layer: LayerFootprint, shape: CacheShape) -> int:
        cells = shape.window_cells(self.window) if layer.has_window else shape.cells
        return int(cells * layer.kv_values * self.element_bytes) + shape.sequences * layer.state_bytes

    def working_bytes(self, shape: CacheShape, has_head: bool, borrowed_bytes: int = 0) -> int:
        """llama.cpp's compute buffer on one device, which may have to hold a weight of another device's."""
        masks = 2 * BATCH * (shape.cells + shape.window_cells(self.window) * bool(self.window))
        in_layers = 4 * BATCH * max((layer.working_values for layer in self.layers), default=0)
        logits = 4 * shape.logit_rows * self.vocabulary_size * has_head
        at_head = logits + 12 * BATCH * self.hidden_size
        # Only in a pass that goes between devices do the logits reuse the masks' memory.
        return max(in_layers + masks + borrowed_bytes, at_head) if borrowed_bytes else masks + max(in_layers, at_head)


class _Keys:
    """Reads an architecture's metadata. A number that is missing or invalid reads as its default."""

    def __init__(self, metadata: Metadata) -> None:
        self.architecture, self._metadata = str(metadata.get("general.architecture")), metadata

    def raw(self, name: str) -> object:
        return self._metadata.get(f"{self.architecture}.{name}")

    def number(self, name: str, layer: int = 0, default: int = 0) -> int:
        value = self.raw(name)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
        return int(value) if isinstance(value, int) and value >= 0 else default


def read_footprint(path: Path, element_bytes: float = 2) -> Footprint:
    parts = [read_tensors(file) for file in weight_files(path)]
    metadata, places = parts[0][0], {name: place for _, own in parts for name, place in own.items()}
    keys = _Keys(metadata)
    by_layer: defaultdict[int | None, dict[str, Place]] = defaultdict(dict)
    for name, place in places.items():
        found = re.fullmatch(r"blk\.(\d{1,5})\.(.*)", name)
        by_layer[int(found[1]) if found else None][found[2] if found else name] = place
    # llama.cpp does not load the layers for multi-token prediction.
    count = keys.number("block_count") - keys.number("nextn_predict_layers")
    layers = [_layer(keys, index, by_layer[index]) for index in range(count)]
    # In a hybrid model, Tiller keeps a full cache even for sliding-window layers.
    if any(layer.state_bytes for layer in layers):
        layers = [layer._replace(has_window=False) for layer in layers]
    outside = by_layer[None]
    head = outside.get("output.weight") or outside.get("token_embd.weight")
    return Footprint(
        layers=tuple(layers),
        head_bytes=head.size if head else 0,
        has_own_head="output.weight" in outside,
        total_bytes=sum(place.size for index in (None, *range(count)) for place in by_layer[index].values()),
        table_bytes=sum(place.size for name, place in outside.items() if name in _TABLES and place is not head),
        vocabulary_size=head.shape[0] if head else 0,
        hidden_size=keys.number("embedding_length"),
        head_size=_head_size(keys, "key", 0, has_window=False),
        window=keys.number("attention.sliding_window") * any(layer.has_window for layer in layers),
        trained_length=gguf_trained_length(metadata),
        element_bytes=element_bytes,
    )


def _layer(keys: _Keys, index: int, tensors: Mapping[str, Place]) -> LayerFootprint:
    """A layer's tensors tell what kind it is, so most families need no entry here."""
    experts = sum(place.size for name, place in tensors.items() if re.match(EXPERT_TENSORS, name))
    has_window = _has_window(keys, index)
    shares_kv = index >= keys.number("block_count") - keys.number("attention.shared_kv_layers")
    return LayerFootprint(
        weight_bytes=sum(place.size for place in tensors.values()) - experts,
        expert_bytes=experts,
        borrowed_bytes=sum(sorted(place.size for place in tensors.values())[-2 if experts else -1 :]),
        kv_values=_kv_values(keys, index, has_window) if "attn_output.weight" in tensors and not shares_kv else 0,
        has_window=has_window,
        state_bytes=4 * _state_values(keys, tensors),
        working_values=_working_values(keys, tensors),
    )


def _has_window(keys: _Keys, index: int) -> bool:
    name = "attention.sliding_window_pattern"
    if not keys.number("attention.sliding_window"):
        return False
    if isinstance(keys.raw(name), list):
        return bool(keys.number(name, index))
    period = keys.number(name, default=_WINDOW_PERIODS.get(keys.architecture, 1))
    return period == 0 or (index + 1) % period != 0


def _head_size(keys: _Keys, part: str, index: int, has_window: bool) -> int:
    usual = keys.number("embedding_length") // max(keys.number("attention.head_count", index), 1)
    size = keys.number(f"attention.{part}_length", default=usual)
    return keys.number(f"attention.{part}_length_swa", default=size) if has_window else size


def _kv_values(keys: _Keys, index: int, has_window: bool) -> int:
    is_latent = keys.number("attention.key_length_mla")  # With MLA, the values are a part of the keys.
    size = sum(_head_size(keys, part, index, has_window) for part in (("key",) if is_latent else ("key", "value")))
    return size * keys.number("attention.head_count_kv", index, keys.number("attention.head_count", index))


def _state_values(keys: _Keys, tensors: Mapping[str, Place]) -> int:
    hidden = keys.number("embedding_length")
    if "shortconv.conv.weight" in tensors:
        return hidden * max(keys.number("shortconv.l_cache") - 1, 0)
    if "time_mix_key.weight" in tensors:  # RWKV
        return hidden * (keys.number("wkv.head_size") + keys.number("token_shift_count", default=2))
    if not any(name.startswith("ssm_conv1d") for name in tensors):
        return 0
    inner, size, past = keys.number("ssm.inner_size"), keys.number("ssm.state_size"), keys.number("ssm.conv_kernel") - 1
    if head_size := keys.number("kda.head_dim"):  # Kimi's delta attention
        return keys.number("attention.head_count") * head_size * (head_size + 3 * max(past, 0))
    return inner * size + max(past, 0) * (inner + 2 * keys.number("ssm.group_count") * size)


def _working_values(keys: _Keys, tensors: Mapping[str, Place]) -> int:
    def inputs(name: str) -> int:
        return tensors[f"{name}.weight"].shape[-1] if f"{name}.weight" in tensors else 0

    hidden, chosen = keys.number("embedding_length"), keys.number("expert_used_count")
    experts = chosen * (3 * inputs("ffn_down_exps") + hidden) * bool(inputs("ffn_down_exps"))
    mixer = 4 * max(inputs("attn_output"), 2 * inputs("ssm_out"))
    return 4 * hidden + max(3 * inputs("ffn_down"), experts, mixer)
