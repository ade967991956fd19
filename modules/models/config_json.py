"""From a config.json to a model's spec, without transformers."""

import math
import re
from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from modules.models.families import FAMILIES
from modules.models.spec import Config, KvShape, ModelSpec, Rope

# Keys that change nothing in a forward pass.
_INERT = re.compile(
    r"_.*|.*_token_id|.*_dropout|transformers.*|unsloth_.*|model_type|architectures|(torch_)?dtype|initializer_range"
    r"|use_cache|pretraining_tp|is_llama_config|rope_interleaved|.*_pdrop|output_router_logits|router_aux_loss_coef"
    r"|router_jitter_noise|cache_implementation|auto_map"
)


class _Usual(BaseModel):
    """What the config of any family may say."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: dict[str, Any] | None = None  # the older name of the next
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: PositiveInt | None = None


class _Config(_Usual):
    """The rest counts only in a family whose row names it."""

    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    no_rope_layers: list[bool] | None = None  # despite its name, true where RoPE is used
    no_rope_layer_interval: PositiveInt | None = None
    attention_multiplier: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0
    hidden_activation: str | None = None
    query_pre_attn_scalar: PositiveFloat | None = None
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window_pattern: PositiveInt | None = None  # each layer of this number has no window
    rope_local_base_freq: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False] | None = None
    num_local_experts: PositiveInt | None = None
    num_experts: int = 0  # another name of the last
    num_experts_per_tok: int = 0
    moe_intermediate_size: PositiveInt | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] | None = None


class _RopeConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "su"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat
    partial_rotary_factor: float | None = Field(gt=0, le=1)
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_slow: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()


def spec_from_config(stored: Config) -> ModelSpec | None:
    """None for another family, or for values that a spec cannot express."""
    if stored.get("model_type") == "gemma3":  # it also sees
        stored = {**stored.get("text_config", {}), "model_type": "gemma3_text"}
    elif stored.get("model_type") in ("idefics3", "smolvlm"):
        stored = {"model_type": "llama", **stored.get("text_config", {})}
    family = FAMILIES.get(str(stored.get("model_type")))
    if family is None:
        return None
    known = {*_Usual.model_fields, *family.keys}
    try:
        config = _Config.model_validate({**family.keys, **{key: stored[key] for key in known & stored.keys()}})
        rope_configs = _rope_configs(config)
    except ValidationError:
        return None
    kv = KvShape.from_config(dict(config))
    uses_rope = _uses_rope(config)
    windows = _windows(config, uses_rope)
    if not len(uses_rope) == len(windows) == kv.layers or config.num_attention_heads % kv.heads:
        return None
    ropes = tuple(_rope(each, config.max_position_embeddings) for each in rope_configs)
    experts, scalar = config.num_local_experts or config.num_experts, config.query_pre_attn_scalar or kv.head_size
    if not all(rope.fits(kv.head_size) and (family.rotates_part or rope.rotated_share == 1) for rope in ropes):
        return None
    if experts and not 0 < config.num_experts_per_tok <= experts:
        return None
    unread = [
        key for key, value in stored.items() if value is not None and key not in known and not _INERT.fullmatch(key)
    ]
    return ModelSpec(
        vocabulary_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.moe_intermediate_size or config.intermediate_size,
        heads=config.num_attention_heads,
        kv=kv,
        activation=config.hidden_activation or config.hidden_act,
        norm_epsilon=config.rms_norm_eps,
        ropes=ropes,
        uses_rope=uses_rope,
        windows=windows,
        qk_norm=family.qk_norm,
        qkv_bias=family.qkv_bias or config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        attention_scale=scalar**-0.5 if config.attention_multiplier is None else config.attention_multiplier,
        embedding_scale=config.hidden_size**0.5 if family.is_gemma else config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
        experts=experts,
        experts_per_token=config.num_experts_per_tok,
        normalises_shares=config.norm_topk_prob,
        norm_offset=float(family.is_gemma),
        has_post_norms=family.is_gemma,
        attention_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
        unread=(*unread, *(key for each in rope_configs for key in each.model_extra or () if key != "type")),
    )


def _uses_rope(config: _Config) -> tuple[bool, ...]:
    layers, interval = config.num_hidden_layers, config.no_rope_layer_interval
    listed = config.no_rope_layers or [not interval or (layer + 1) % interval != 0 for layer in range(layers)]
    return tuple(listed[:layers])


def _windows(config: _Config, uses_rope: tuple[bool, ...]) -> tuple[int | None, ...]:
    if config.layer_types is not None:
        slides = [kind == "sliding_attention" for kind in config.layer_types]
    elif pattern := config.sliding_window_pattern:
        slides = [(layer + 1) % pattern != 0 for layer in range(config.num_hidden_layers)]
    elif config.no_rope_layer_interval:
        slides = [not each for each in uses_rope]
    else:
        slides = [layer >= config.max_window_layers for layer in range(config.num_hidden_layers)]
    return tuple(config.sliding_window if each and config.use_sliding_window else None for each in slides)


def _rope_configs(config: _Config) -> list[_RopeConfig]:
    if config.rope_local_base_freq is None:
        return [_rope_config(config, config.rope_theta, config.rope_scaling or config.rope_parameters or {})]
    by_layer = config.rope_parameters or {}
    return [
        _rope_config(config, config.rope_theta, (by_layer.get("full_attention") or {}) | (config.rope_scaling or {})),
        _rope_config(config, config.rope_local_base_freq, by_layer.get("sliding_attention") or {}),
    ]


def _rope_config(config: _Config, theta: float, parameters: Config) -> _RopeConfig:
    given = {
        "rope_theta": theta,
        "partial_rotary_factor": config.partial_rotary_factor,
        "original_max_position_embeddings": config.max_position_embeddings,
        **parameters,
    }
    if config.original_max_position_embeddings:
        given["original_max_position_embeddings"] = config.original_max_position_embeddings
    return _RopeConfig.model_validate(given)


def _rope(config: _RopeConfig, context: int) -> Rope:
    kind, original = config.rope_type, config.original_max_position_embeddings
    factor = config.factor or context / original
    plain = Rope(config.rope_theta, rotated_share=config.partial_rotary_factor or 1)
    if kind == "default":
        return plain
    if kind in ("longrope", "su") or config.long_factor:  # early Phi-3 configs call it yarn
        amplitude = config.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        short, long = config.short_factor, config.long_factor
        return replace(plain, original_context=original, amplitude=amplitude, divisors=short, long_divisors=long)
    scaled = replace(plain, scaling=kind, factor=factor, original_context=original)
    if kind != "yarn":
        return replace(scaled, fast_turns=config.high_freq_factor, slow_turns=config.low_freq_factor)

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    if config.attention_factor is not None:
        amplitude = config.attention_factor
    else:
        is_ratio = config.mscale and config.mscale_all_dim
        amplitude = gain(config.mscale or 0) / gain(config.mscale_all_dim or 0) if is_ratio else gain(1)
    fast, slow = config.beta_fast or 32, config.beta_slow or 1
    return replace(scaled, fast_turns=fast, slow_turns=slow, rounds_ramp=config.truncate, amplitude=amplitude)
