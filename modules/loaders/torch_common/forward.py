"""Runs all sequences through a model as one row of tokens, with an attention function that keeps them apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from modules.loaders.torch_common.hidden_state_hook import HiddenStateHook, decoder_layers, hooked

Tensor = torch.Tensor
# The attention of one step takes a layer's number, query, key, value, scale, window and soft cap. It stores the key and
# the value, and returns the output. The tensors are [tokens, heads, size].
Attention = Callable[[int, Tensor, Tensor, Tensor, float, int | None, float | None], Tensor]
# A forward pass takes tokens and their positions, and returns the logits of the given rows, or of all for None.
Forward = Callable[[Tensor, Tensor, list[int] | None, Attention, HiddenStateHook | None], Tensor]

_NAME = "tiller_packed"


@dataclass
class _Pass:
    attention: Attention
    layer: int = 0
    saw_window: bool = False


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    current: _Pass = options["tiller_pass"]
    scale, window = options.get("scaling") or query.shape[-1] ** -0.5, options.get("sliding_window")
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    out = current.attention(current.layer, query, key, value, scale, window, options.get("softcap"))
    current.layer += 1
    current.saw_window |= window is not None
    return out[None], None


def may_be_packed(module: Any) -> bool:
    """Rules out what a short trial cannot show: behaviour that begins far into a sequence."""
    config = module.config.get_text_config(decoder=True)
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        not module.config.is_encoder_decoder
        and module.is_backend_compatible()
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attention_chunk_size", None)
        and rope_type not in ("dynamic", "longrope")
    )


class ModuleForward:
    """The model's own forward pass, through transformers' attention interface."""

    def __init__(self, module: Any) -> None:
        self._module, config = module, module.config.get_text_config(decoder=True)
        has_window = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
        self._needs_window = has_window and "sliding_attention" in (
            getattr(config, "layer_types", None) or ["sliding_attention"]
        )
        self._layers = decoder_layers(module)
        AttentionInterface.register(_NAME, _attention)
        module.set_attn_implementation(_NAME)

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        rows: list[int] | None,
        attention: Attention,
        hook: HiddenStateHook | None,
    ) -> Tensor:
        current = _Pass(attention)
        with hooked(self._layers, hook):
            logits: Tensor = self._module(
                input_ids=tokens[None],
                position_ids=positions.unsqueeze(-2),
                # This is a list, as a tensor would go to the first GPU and the head may be on another. It is never
                # empty, because no module takes an empty input.
                logits_to_keep=0 if rows is None else rows or [0],
                use_cache=False,
                tiller_pass=current,
            ).logits
        if self._needs_window and not current.saw_window:
            raise NotImplementedError("the model does not tell its attention function of its sliding window")
        return logits[0, : len(tokens if rows is None else rows)]
