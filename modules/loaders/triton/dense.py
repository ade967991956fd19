"""A dense family's forward pass, with fused norms and RoPE.

The matrices stay transformers' modules, so bitsandbytes and adapters work as they are.
"""

from typing import Any

import torch
import triton

from modules.loaders.torch_common.forward import Attention
from modules.loaders.torch_common.hidden_state_hook import HiddenStateHook
from modules.loaders.triton import layer_kernels as kernels
from modules.models.layers.attention import Attention as AttentionSpec
from modules.models.layers.feed_forward import Mlp
from modules.models.rope import cos_sin_tables
from modules.models.spec import LayerSpec, ModelSpec

_COLUMNS = 2048


def fits_dense_forward(spec: ModelSpec) -> bool:
    return spec.has_plain_keys and bool(spec.ropes) and all(map(_is_plain, spec.layers))


def _is_plain(layer: LayerSpec) -> bool:
    attention, mlp = layer.mixer, layer.feed_forward
    if not isinstance(attention, AttentionSpec) or not isinstance(mlp, Mlp) or layer.embedding or layer.has_scale:
        return False
    extras = attention.has_output_gate, attention.has_sinks, attention.query_growth, attention.value_norm
    return mlp.is_gated and mlp.activation in ("silu", "gelu_pytorch_tanh") and not any(extras)


class DenseForward:
    def __init__(self, module: Any, spec: ModelSpec, context_size: int) -> None:
        decoder, self._spec = module.get_decoder(), spec
        self._attentions = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, AttentionSpec)]
        self._mlps = [layer.feed_forward for layer in spec.layers if isinstance(layer.feed_forward, Mlp)]
        self._embeddings, self._head = module.get_input_embeddings(), module.get_output_embeddings()
        self._layers, self._rope_tables = list(decoder.layers), spec.rope_tables
        self._norms: list[torch.Tensor | None] = []  # These three lists have two entries for each layer.
        self._post_norms: list[torch.Tensor | None] = []
        self._qk_norms: list[torch.Tensor | None] = []
        for own, layer, attention in zip(self._layers, spec.layers, self._attentions, strict=True):
            self._norms += (own.get_parameter(each.norm) for each in layer.sublayers)
            self._post_norms += (
                own.get_parameter(each.post_norm) if each.post_norm else None for each in layer.sublayers
            )
            self._qk_norms += list(map(own.get_parameter, attention.other_tensors(spec.hidden_size))) or [None, None]
        self._norms.append(decoder.norm.weight)
        tables = torch.from_numpy(cos_sin_tables(spec, context_size, torch))
        self._cos_sin = [table.contiguous().to(decoder.norm.weight.device) for table in tables.unbind(1)]
        # Gemma's module scales what it looks up.
        self._embedding_scale = 1 if hasattr(self._embeddings, "embed_scale") else spec.embedding_scale

    def __call__(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        rows: list[int] | None,
        attention: Attention,
        hook: HiddenStateHook | None,
    ) -> torch.Tensor:
        spec = self._spec
        with torch.cuda.device_of(tokens):
            hidden = self._embeddings(tokens) * self._embedding_scale
            if hook:
                hook.before(hidden)
            normed = self._add_norm(hidden, None, 0)
            for index, layer in enumerate(self._layers):
                query, key, value = self._heads(index, layer.self_attn, normed, positions)
                mixer = self._attentions[index]
                attended = attention(index, query, key, value, mixer.scale, mixer.window, mixer.score_cap)
                normed = self._add_norm(hidden, layer.self_attn.o_proj(attended.flatten(1)), 2 * index + 1)
                normed = self._add_norm(hidden, self._mlp(index, layer.mlp, normed), 2 * index + 2)
                if hook:
                    hook.after(index, hidden)
                    normed = self._add_norm(hidden, None, 2 * index + 2)
            logits: torch.Tensor = self._head(normed if rows is None else normed[rows])
        if spec.logit_divisor != 1:
            logits = logits.float() / spec.logit_divisor
        return torch.tanh(logits.float() / spec.logit_cap) * spec.logit_cap if spec.logit_cap else logits

    def _add_norm(self, hidden: torch.Tensor, addition: torch.Tensor | None, norm: int) -> torch.Tensor:
        spec, out = self._spec, torch.empty_like(hidden)
        kernels.add_rms_norm[(len(hidden),)](
            *(hidden, addition, self._post_norms[norm - 1], float(spec.residual_scale)),
            *(self._norms[norm], float(spec.norm_epsilon), out, spec.hidden_size, spec.norm_offset),
            num_warps=8,
        )
        return out

    def _heads(self, layer: int, module: Any, normed: torch.Tensor, positions: torch.Tensor) -> list[torch.Tensor]:
        spec, mixer = self._spec, self._attentions[layer]
        heads, key_heads, size = mixer.heads, mixer.kv_heads, mixer.head_size
        if hasattr(module, "qkv_proj"):
            projected = module.qkv_proj(normed).split([heads * size, key_heads * size, key_heads * size], 1)
        else:
            projected = [projection(normed) for projection in (module.q_proj, module.k_proj, module.v_proj)]
        query, key, value = (each.unflatten(1, (-1, size)) for each in projected)
        rotated = [query.new_empty(query.shape), key.new_empty(key.shape)]
        cos_sin = self._cos_sin[self._rope_tables[layer]]
        kernels.rope[(len(normed),)](
            *(query, query.stride(0), key, key.stride(0), *self._qk_norms[2 * layer : 2 * layer + 2]),
            *(float(spec.norm_epsilon), positions, cos_sin, *rotated, heads, key_heads, size),
            *(cos_sin.shape[1] // 2 * (mixer.rope is not None), spec.norm_offset),
            num_warps=8,
        )
        return [*rotated, value]

    def _mlp(self, layer: int, module: Any, normed: torch.Tensor) -> torch.Tensor:
        if hasattr(module, "gate_up_proj"):
            gate, up = module.gate_up_proj(normed).chunk(2, 1)
        else:
            gate, up = module.gate_proj(normed), module.up_proj(normed)
        part = self._mlps[layer]
        out, size, is_gelu = gate.new_empty(gate.shape), part.size, part.activation != "silu"
        grid = len(gate), triton.cdiv(size, _COLUMNS)
        kernels.gated_activation[grid](gate, up, gate.stride(0), out, size, is_gelu, _COLUMNS)
        return module.down_proj(out)
