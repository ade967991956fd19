"""From a config.json to a model's spec, without transformers."""

import math
import re
from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from modules.models.families import all_families
from modules.models.family import Family
from modules.models.gguf.header import Unsupported
from modules.models.layers.attention import Rope
from modules.models.sizes import Config
from modules.models.spec import ModelSpec

# These keys change nothing in a forward pass.
_INERT = re.compile(
    r"_.*|.*_token_id|.*_dropout|transformers.*|unsloth_.*|model_type|architectures|(torch_)?dtype|initializer_range"
    r"|use_cache|pretraining_tp|is_llama_config|rope_interleaved|.*_pdrop|output_router_logits|router_aux_loss_coef"
    r"|router_jitter_noise|cache_implementation|auto_map|mtp_.*|mamba_ssm_dtype|mrope_(section|interleaved)|type"
)


class _RopeConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "su", "proportional"] = Field(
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
    """Returns None for another family, or for values that a spec cannot express."""
    families = {each.model_type: each for each in all_families() if each.model_type}
    for each in families.values():
        if stored.get("model_type") in each.multimodal_types:
            tied = {"tie_word_embeddings": True} if stored.get("tie_word_embeddings") else {}
            stored = {"model_type": each.model_type, **stored.get("text_config", {}), **tied}
    if (family := families.get(str(stored.get("model_type")))) is None:
        return None
    known = family.config_keys()
    try:
        config = family.model_validate({key: stored[key] for key in known & stored.keys()})
        rope_configs = _rope_configs(config)
        sizes = [config.head_size(slides) for slides in (False, True)][: len(rope_configs)]
        ropes = [
            _rope(each, size, config.max_position_embeddings) for each, size in zip(rope_configs, sizes, strict=True)
        ]
        in_rope = {key: value for each in rope_configs for key, value in (each.model_extra or {}).items()}
        stored = {**stored, **in_rope}
        spec = family.model_validate({key: stored[key] for key in known & stored.keys()} | {"ropes": ropes}).spec()
    except (ValueError, Unsupported):  # pydantic's errors are ValueErrors too.
        return None
    if not family.rotates_part and [rope.size for rope in ropes] != sizes:
        return None
    given = [key for key, value in stored.items() if value is not None and key not in family.inert_keys]
    return replace(spec, unread=tuple(key for key in given if key not in known and not _INERT.fullmatch(key)))


def _rope_configs(config: Family) -> list[_RopeConfig]:
    if config.rope_local_base_freq is None:
        return [_rope_config(config, config.rope_theta, config.rope_scaling or config.rope_parameters or {})]
    by_layer = config.rope_parameters or {}
    return [
        _rope_config(config, config.rope_theta, (by_layer.get("full_attention") or {}) | (config.rope_scaling or {})),
        _rope_config(config, config.rope_local_base_freq, by_layer.get("sliding_attention") or {}),
    ]


def _rope_config(config: Family, theta: float, parameters: Config) -> _RopeConfig:
    given = {
        "rope_theta": theta,
        "partial_rotary_factor": config.partial_rotary_factor,
        "original_max_position_embeddings": config.max_position_embeddings,
        **parameters,
    }
    if config.original_max_position_embeddings:
        given["original_max_position_embeddings"] = config.original_max_position_embeddings
    return _RopeConfig.model_validate(given)


def _rope(config: _RopeConfig, head_size: int, context: int) -> Rope:
    kind, original = config.rope_type, config.original_max_position_embeddings
    factor = config.factor or context / original
    rotated = int(head_size * (config.partial_rotary_factor or 1) + 1e-6)
    plain = Rope(config.rope_theta, rotated, original_context=original)
    if kind == "default":
        return plain
    if kind == "proportional":
        still = head_size // 2 - rotated // 2
        return replace(plain, size=head_size, still_pairs=still, scaling="linear", factor=config.factor or 1)
    if kind in ("longrope", "su") or config.long_factor:  # Early Phi-3 configs call LongRoPE "yarn".
        amplitude = config.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        short, long = config.short_factor, config.long_factor
        return replace(plain, amplitude=amplitude, divisors=short, long_divisors=long)
    scaled = replace(plain, scaling=kind, factor=factor)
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
