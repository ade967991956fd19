"""From a config.json to a model's spec, without transformers."""

import math
import re
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from modules.loaders.families import FAMILIES
from modules.loaders.spec import Config, KvShape, ModelSpec, Rope

# Keys that change nothing in a forward pass.
_INERT = re.compile(
    r"_.*|.*_token_id|.*_dropout|transformers.*|unsloth_.*|model_type|architectures|(torch_)?dtype|initializer_range"
    r"|use_cache|pretraining_tp|is_llama_config|rope_interleaved"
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


class _RopeConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat
    partial_rotary_factor: float | None = Field(ge=1, le=1)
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


def spec_from_config(stored: Config) -> ModelSpec | None:
    """None for another family, or for values that a spec cannot express."""
    family = FAMILIES.get(str(stored.get("model_type")))
    if family is None:
        return None
    known = {*_Usual.model_fields, *family.keys}
    try:
        config = _Config.model_validate({**family.keys, **{key: stored[key] for key in known & stored.keys()}})
        rope = _rope_config(config)
    except ValidationError:
        return None
    kv = KvShape.from_config(dict(config))
    uses_rope = _uses_rope(config)
    windows = _windows(config, uses_rope)
    if not len(uses_rope) == len(windows) == kv.layers or config.num_attention_heads % kv.heads:
        return None
    unread = [key for key in stored if key not in known and not _INERT.fullmatch(key)]
    return ModelSpec(
        vocabulary_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv=kv,
        activation=config.hidden_act,
        norm_epsilon=config.rms_norm_eps,
        rope=_rope(rope, config.max_position_embeddings),
        uses_rope=uses_rope,
        windows=windows,
        qk_norm=family.qk_norm,
        qkv_bias=family.qkv_bias or config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        attention_scale=kv.head_size**-0.5 if config.attention_multiplier is None else config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
        unread=(*unread, *((rope.model_extra or {}).keys() - {"type"})),
    )


def _uses_rope(config: _Config) -> tuple[bool, ...]:
    layers, interval = config.num_hidden_layers, config.no_rope_layer_interval
    listed = config.no_rope_layers or [not interval or (layer + 1) % interval != 0 for layer in range(layers)]
    return tuple(listed[:layers])


def _windows(config: _Config, uses_rope: tuple[bool, ...]) -> tuple[int | None, ...]:
    if config.layer_types is not None:
        slides = [kind == "sliding_attention" for kind in config.layer_types]
    elif config.no_rope_layer_interval:
        slides = [not each for each in uses_rope]
    else:
        slides = [layer >= config.max_window_layers for layer in range(config.num_hidden_layers)]
    return tuple(config.sliding_window if each and config.use_sliding_window else None for each in slides)


def _rope_config(config: _Config) -> _RopeConfig:
    given = {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor,
        "original_max_position_embeddings": config.max_position_embeddings,
        **(config.rope_scaling or config.rope_parameters or {}),
    }
    if config.original_max_position_embeddings:
        given["original_max_position_embeddings"] = config.original_max_position_embeddings
    return _RopeConfig.model_validate(given)


def _rope(config: _RopeConfig, context: int) -> Rope:
    kind, original = config.rope_type, config.original_max_position_embeddings
    factor = config.factor or context / original
    if kind == "default":
        return Rope(config.rope_theta)
    if kind != "yarn":
        return Rope(config.rope_theta, kind, factor, original, config.high_freq_factor, config.low_freq_factor)

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    amplitude = config.attention_factor
    if amplitude is None:
        is_ratio = config.mscale and config.mscale_all_dim
        amplitude = gain(config.mscale or 0) / gain(config.mscale_all_dim or 0) if is_ratio else gain(1)
    turns = config.beta_fast or 32, config.beta_slow or 1
    return Rope(config.rope_theta, kind, factor, original, *turns, config.truncate, amplitude)
