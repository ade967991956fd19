"""From a GGUF file's metadata to a model's spec."""

import math
from dataclasses import replace
from itertools import takewhile
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from modules.models.families import all_families
from modules.models.family import Family
from modules.models.gguf.header import Metadata, Unsupported
from modules.models.layers.attention import Rope
from modules.models.spec import EMBEDDINGS, HEAD, ModelSpec, in_layer
from modules.models.tensors import TensorSource

# Any other key outside the architecture's own may change the arithmetic, as `prism.hadamard.*` does.
_KNOWN_PREFIXES = (
    *("general.", "split."),
    *("tokenizer.ggml.", "tokenizer.chat_template", "tokenizer.huggingface.json"),  # `vocabulary.py` checks the first
    *("quantize.", "mradermacher.", "unsloth."),  # quantisers' notes
)
_ROPE_TENSORS = ({"rope_freqs.weight"}, {"rope_factors_short.weight", "rope_factors_long.weight"})  # either, or none
_MAY_BE_LISTS = ("feed_forward_length", "attention.head_count_kv", "attention.sliding_window_pattern")
_STILL = 1e29  # The converter stops a pair of dimensions from turning with a divisor above this.


class _Keys(BaseModel):
    """The keys that any family may have, after the architecture's name and with underscores for dots."""

    model_config = ConfigDict(allow_inf_nan=False)

    block_count: Annotated[int, Field(gt=0, le=512)]
    nextn_predict_layers: NonNegativeInt = 0  # These layers are the last of `block_count`.
    context_length: PositiveInt
    embedding_length: PositiveInt
    feed_forward_length: NonNegativeInt | list[NonNegativeInt] = 0
    vocab_size: int = 0
    attention_head_count: PositiveInt
    attention_head_count_kv: PositiveInt | list[NonNegativeInt] | None = None
    attention_key_length: PositiveInt | None = None
    attention_value_length: PositiveInt | None = None
    attention_layer_norm_epsilon: NonNegativeFloat = 0  # Nemotron's RMS norms have their epsilon here.
    attention_layer_norm_rms_epsilon: NonNegativeFloat = Field(
        validation_alias=AliasChoices("attention_layer_norm_rms_epsilon", "attention_layer_norm_epsilon")
    )
    attention_sliding_window: Annotated[int, Field(ge=0, lt=2**32)] = 0
    attention_sliding_window_pattern: NonNegativeInt | list[bool] | None = None
    attention_scale: NonNegativeFloat = 0
    attn_logit_softcapping: NonNegativeFloat = 0
    final_logit_softcapping: NonNegativeFloat = 0
    embedding_scale: NonNegativeFloat = 0
    residual_scale: NonNegativeFloat = 0
    logit_scale: NonNegativeFloat = 0
    expert_count: Annotated[int, Field(ge=0, le=1024)] = 0
    expert_used_count: NonNegativeInt = 0
    expert_feed_forward_length: NonNegativeInt = 0
    expert_shared_feed_forward_length: NonNegativeInt = 0
    expert_group_count: Literal[0, 1] = 0
    expert_group_used_count: Literal[0, 1] = 0
    rope_dimension_count: PositiveInt | None = None
    rope_freq_base: Annotated[float, Field(gt=1)] = 10_000
    rope_freq_base_swa: Annotated[float, Field(gt=1)] = 10_000
    rope_scaling_type: Literal["none", "linear", "yarn", "longrope"] = "linear"
    rope_scaling_factor: NonNegativeFloat = 0
    rope_scaling_attn_factor: PositiveFloat = 1
    rope_scaling_original_context_length: PositiveInt | None = None
    rope_scaling_finetuned: bool = True
    rope_scaling_yarn_beta_fast: PositiveFloat = 32
    rope_scaling_yarn_beta_slow: PositiveFloat = 1
    rope_scaling_yarn_log_multiplier: NonNegativeFloat = 0


def family_of(metadata: Metadata) -> type[Family]:
    name = str(metadata.get("general.architecture"))
    for family in all_families():
        if name and family.architecture == name:
            return family
    raise Unsupported(f"the architecture {name[:80]!r}")


def _keys(metadata: Metadata, family: type[Family]) -> tuple[_Keys, dict[str, Any]]:
    """Returns the usual keys, and the family's own under the names of its fields."""
    prefix = f"{family.architecture}."
    for key in metadata:
        if not key.startswith((prefix, *_KNOWN_PREFIXES)):
            raise Unsupported(f"the setting {key[:80]!r}")
    given = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    own = {field: given[key] for key, field in family.gguf_keys.items() if field and key in given}
    given = {key: value for key, value in given.items() if key not in family.gguf_keys}
    for key, value in given.items():
        if isinstance(value, list) and key not in _MAY_BE_LISTS:  # The key has a value for each layer.
            given[key] = value[0] if len(set(value)) == 1 else None
        if given[key] is None or key.replace(".", "_") not in _Keys.model_fields:
            raise Unsupported(f"the setting {key[:80]!r}")
    return _Keys.model_validate({key.replace(".", "_"): value for key, value in given.items()}), own


def prediction_blocks(metadata: Metadata) -> range:
    """The numbers of the blocks that follow the model's layers, and only predict several tokens at once."""
    keys, _ = _keys(metadata, family_of(metadata))
    return range(keys.block_count - keys.nextn_predict_layers, keys.block_count)


def spec_from_gguf(metadata: Metadata, source: TensorSource) -> ModelSpec:
    """Returns the model's spec. Raises `Unsupported`, or a `ValueError` if the metadata is inconsistent."""
    family = family_of(metadata)
    keys, own = _keys(metadata, family)
    head_size = keys.attention_key_length or keys.embedding_length // keys.attention_head_count
    if keys.attention_value_length not in (None, head_size):
        raise Unsupported("values of another size than the keys")
    ropes = [_rope(keys, head_size, source)]
    if family.model_fields["rope_local_base_freq"].default:
        ropes.append(Rope(keys.rope_freq_base_swa, head_size))

    def has_bias(linear: str) -> bool:
        """Whether the first layer that has this linear map gives it a bias."""
        names = (in_layer(index, linear) for index in range(keys.block_count))
        return next((f"{name}.bias" in source.shapes for name in names if f"{name}.weight" in source.shapes), False)

    layers = keys.block_count - keys.nextn_predict_layers
    mlp_sizes = _by_layer(keys.feed_forward_length or keys.expert_feed_forward_length, layers)
    kv_heads = _by_layer(keys.attention_head_count_kv or keys.attention_head_count, layers)
    usual = {
        "is_gguf": True,
        "vocab_size": source.shapes.get(EMBEDDINGS, (1,))[0],
        "hidden_size": keys.embedding_length,
        "gguf_names": frozenset(source.shapes),
        "intermediate_size": max(mlp_sizes, default=0),
        "mlp_sizes_by_layer": mlp_sizes,
        "num_hidden_layers": layers,
        "num_attention_heads": keys.attention_head_count,
        "kv_heads_by_layer": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.context_length,
        "rms_norm_eps": keys.attention_layer_norm_rms_epsilon,
        "ropes": [replace(rope, pairs_neighbours=family.gguf_permutes_heads) for rope in ropes],
        "tie_word_embeddings": f"{HEAD}.weight" not in source.shapes,
        "qkv_bias": has_bias("self_attn.q_proj"),
        "attention_bias": has_bias("self_attn.o_proj"),
        "mlp_bias": has_bias("mlp.up_proj"),
        "attention_multiplier": keys.attention_scale or None,
        "embedding_multiplier": keys.embedding_scale or 1,
        "residual_multiplier": keys.residual_scale or 1,
        "logits_scaling": keys.logit_scale or 1,
        "attn_logit_softcapping": keys.attn_logit_softcapping or None,
        "final_logit_softcapping": keys.final_logit_softcapping or None,
        "num_local_experts": keys.expert_count,
        "num_experts_per_tok": keys.expert_used_count,
        "moe_intermediate_size": keys.expert_feed_forward_length or None,
        "shared_expert_intermediate_size": keys.expert_shared_feed_forward_length,
    }
    return family.model_validate(usual | _windows(keys, family) | own).spec()


def _by_layer(given: int | list[int], layers: int) -> list[int]:
    if isinstance(given, list) and len(given) < layers:
        raise ValueError("a list of sizes is shorter than its layers")
    return given[:layers] if isinstance(given, list) else [given] * layers


def _windows(keys: _Keys, family: type[Family]) -> dict[str, Any]:
    """llama.cpp reads a window only for some families."""
    if family.gguf_window_pattern is None:
        return {"sliding_window": None}
    layers, given = keys.block_count - keys.nextn_predict_layers, keys.attention_sliding_window_pattern
    pattern = family.gguf_window_pattern if given is None else given
    slides = pattern if isinstance(pattern, list) else [(n + 1) % (pattern or layers + 1) != 0 for n in range(layers)]
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return {"sliding_window": keys.attention_sliding_window or None, "layer_types": kinds}


def _rope(keys: _Keys, head_size: int, source: TensorSource) -> Rope:
    def divisors(name: str) -> tuple[float, ...]:
        is_there = f"{name}.weight" in source.shapes
        return tuple(source.read(f"{name}.weight").floats()[0].tolist()) if is_there else ()

    if (tensors := {name for name in source.shapes if name.startswith("rope_")}) and tensors not in _ROPE_TENSORS:
        raise Unsupported(f"RoPE with the tensors {', '.join(sorted(tensors))}")
    factor = keys.rope_scaling_factor or 1
    rope = Rope(
        keys.rope_freq_base,
        keys.rope_dimension_count or head_size,
        original_context=keys.rope_scaling_original_context_length or keys.context_length,
        amplitude=keys.rope_scaling_attn_factor,
        divisors=divisors("rope_freqs") or divisors("rope_factors_short"),
        long_divisors=divisors("rope_factors_long"),
        still_pairs=len(list(takewhile(lambda divisor: divisor > _STILL, reversed(divisors("rope_freqs"))))),
    )
    if keys.rope_scaling_type == "yarn":
        gain = 0.1 * math.log(max(factor, 1))
        amplitude = rope.amplitude * (1 + gain) / (1 + gain * keys.rope_scaling_yarn_log_multiplier)
        fast, slow = keys.rope_scaling_yarn_beta_fast, keys.rope_scaling_yarn_beta_slow
        return replace(rope, scaling="yarn", factor=factor, fast_turns=fast, slow_turns=slow, amplitude=amplitude)
    return rope if keys.rope_scaling_type == "none" else replace(rope, scaling="linear", factor=factor)
