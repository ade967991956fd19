"""The loader around the fused step: it reads the model's shape and keeps the cache's pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from modules.loaders.contract import Feed, Loader, Logits, ModelInfo
from modules.loaders.fused import step
from modules.loaders.fused.layout import PAGE, Batch, Model, Scratch
from modules.loaders.fused.linear import padded
from modules.loaders.fused.tiles import BLOCK, ELEMENT_BYTES, FLOAT16, FLOAT32, INT8
from modules.loaders.options import LoadOptions
from modules.native.memory import aligned_bytes
from modules.native.work_queue import new_work_queue

_FAMILY = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_ATTENTION_ROWS = 24
_SKEW = 16  # floats added to a row, so that rows do not all compete for one set of the cache


def fits_fused_step(config: Any) -> bool:
    if config.model_type not in _FAMILY:
        return False
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return (
        config.hidden_act == "silu"
        and config.hidden_size % BLOCK == head_size % BLOCK == 0
        and config.rope_parameters.get("rope_type") in ("default", "linear", "llama3", "yarn")
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


def _stacked(norms: Sequence[Any]) -> NDArray[np.float32]:
    return np.array([norm.weight.detach().float().numpy() for norm in norms] or np.empty((0, 0)), np.float32)


def _describe(module: Any) -> Model:
    config, layers = module.config, module.model.layers
    attentions = [layer.self_attn for layer in layers]
    linears = [
        linear
        for a, mlp in ((layer.self_attn, layer.mlp) for layer in layers)
        for linear in (a.q_proj, a.k_proj, a.v_proj, a.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    ]
    matrices = np.concatenate([linear.matrix for linear in (*linears, module.lm_head)])
    norms = [norm for layer in layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
    windows = [getattr(a, "sliding_window", getattr(config, "sliding_window", None)) or 2**31 for a in attentions]
    return Model(
        matrices=matrices,
        norms=_stacked([*norms, module.model.norm]),
        head_norms=_stacked([norm for a in attentions if hasattr(a, "q_norm") for norm in (a.q_norm, a.k_norm)]),
        windows=np.array(windows, np.int64),
        uses_rope=np.array([getattr(a, "use_rope", 1) for a in attentions], np.int64),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=attentions[0].head_dim,
        epsilon=float(config.rms_norm_eps),
        attention_scale=float(attentions[0].scaling),
        cache_kind=FLOAT16 if matrices[0]["kind"] == INT8 else FLOAT32,
    )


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
    def __init__(self, module: Any, info: ModelInfo, options: LoadOptions) -> None:
        """`module` is a transformers model whose linear layers are all `PackedLinear`."""
        self.info, self._module, self._threads = info, module, options.thread_count
        self._model = model = _describe(module)
        self._embeddings = module.get_input_embeddings().weight.detach()
        cosines, sines = module.model.rotary_emb(torch.zeros(1), torch.arange(info.context_size + 1)[None])
        half = model.head_size // 2
        self._cos_sin = torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1).numpy()
        token_bytes = len(model.windows) * model.kv_heads * 2 * model.head_size * ELEMENT_BYTES[model.cache_kind]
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
            hidden=self._embeddings[tokens].float().numpy(),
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
        return self._logits[: len(logit_rows), : len(self.info.vocabulary)]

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
