"""From a GGUF file's metadata to a model's spec."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from modules.models.gguf.header import Metadata, Unsupported
from modules.models.spec import EMBEDDINGS, HEAD, KvShape, ModelSpec, Rope
from modules.models.tensors import TensorSource


class Architecture(NamedTuple):
    rotates_neighbours: bool = False
    window_pattern: int | None = None  # each layer of this number has no window; with 0 all have one
    no_rope_interval: int = 0
    is_gemma: bool = False


ARCHITECTURES: Mapping[str, Architecture] = MappingProxyType(
    {
        "gemma2": Architecture(window_pattern=2, is_gemma=True),
        "gemma3": Architecture(window_pattern=6, is_gemma=True),
        "granite": Architecture(rotates_neighbours=True),
        "granitemoe": Architecture(rotates_neighbours=True),
        "llama": Architecture(rotates_neighbours=True),  # Mistral and Mixtral too
        "phi3": Architecture(window_pattern=0),
        "qwen2": Architecture(),
        "qwen3": Architecture(),
        "qwen3moe": Architecture(),
        "smollm3": Architecture(rotates_neighbours=True, no_rope_interval=4),
    }
)
_GEMMA_27B = (("gemma2", 46), ("gemma3", 62))  # by their layers; the file does not say that they scale otherwise
# Any other key outside the architecture's own may change the arithmetic, as `prism.hadamard.*` does.
_KNOWN_PREFIXES = (
    *("general.", "split."),
    *("tokenizer.ggml.", "tokenizer.chat_template", "tokenizer.huggingface.json"),  # `vocabulary.py` checks the first
    *("quantize.", "mradermacher.", "unsloth."),  # quantisers' notes
)
_ROPE_TENSORS = ({"rope_freqs.weight"}, {"rope_factors_short.weight", "rope_factors_long.weight"})  # either, or none


class _Keys(BaseModel):
    """Those after the architecture's name, with underscores for dots."""

    model_config = ConfigDict(allow_inf_nan=False)

    block_count: Annotated[int, Field(gt=0, le=512)]
    context_length: PositiveInt
    embedding_length: PositiveInt
    feed_forward_length: NonNegativeInt = 0
    vocab_size: int = 0
    attention_head_count: PositiveInt
    attention_head_count_kv: PositiveInt | None = None
    attention_key_length: PositiveInt | None = None
    attention_value_length: PositiveInt | None = None
    attention_layer_norm_rms_epsilon: NonNegativeFloat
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
    expert_shared_feed_forward_length: int = 0  # its tensors would give it away
    rope_dimension_count: PositiveInt | None = None
    rope_freq_base: Annotated[float, Field(gt=1)] = 10_000
    rope_freq_base_swa: Annotated[float, Field(gt=1)] = 10_000
    rope_scaling_type: Literal["none", "linear", "yarn", "longrope"] = "linear"
    rope_scaling_factor: NonNegativeFloat = 0
    rope_scaling_attn_factor: PositiveFloat = 1
    rope_scaling_original_context_length: PositiveInt | None = None
    rope_scaling_finetuned: bool = True


def architecture_of(metadata: Metadata) -> str:
    name = str(metadata.get("general.architecture"))
    if name not in ARCHITECTURES:
        raise Unsupported(f"the architecture {name[:80]!r}")
    return name


def _keys(metadata: Metadata, name: str) -> _Keys:
    for key in metadata:
        if not key.startswith((f"{name}.", *_KNOWN_PREFIXES)):
            raise Unsupported(f"the setting {key[:80]!r}")
    given = {key[len(name) + 1 :]: value for key, value in metadata.items() if key.startswith(f"{name}.")}
    for key, value in given.items():
        if isinstance(value, list) and not key.endswith("pattern"):  # one for each layer
            given[key] = value[0] if len(set(value)) == 1 else None
        if given[key] is None or key.replace(".", "_") not in _Keys.model_fields:
            raise Unsupported(f"the setting {key[:80]!r}")
    return _Keys.model_validate({key.replace(".", "_"): value for key, value in given.items()})


def spec_from_gguf(metadata: Metadata, source: TensorSource) -> ModelSpec:
    """Raises `Unsupported`, or a `ValueError` for what cannot be true."""
    name = architecture_of(metadata)
    family, keys = ARCHITECTURES[name], _keys(metadata, name)
    layers, heads, hidden = keys.block_count, keys.attention_head_count, keys.embedding_length
    kv = KvShape(layers, keys.attention_head_count_kv or heads, keys.attention_key_length or hidden // heads)
    mlp_size = (keys.expert_count and keys.expert_feed_forward_length) or keys.feed_forward_length
    if heads % kv.heads or not kv.head_size or not mlp_size:
        raise ValueError("its heads or its sizes do not fit together")
    if keys.expert_count and not 0 < keys.expert_used_count <= keys.expert_count:
        raise ValueError("it uses experts that it does not have")
    if keys.attention_value_length not in (None, kv.head_size):
        raise Unsupported("values of another size than the keys")
    ropes = (_rope(keys, kv.head_size, source), *[Rope(keys.rope_freq_base_swa)] * (name == "gemma3"))
    scalar = hidden // heads if (name, layers) in _GEMMA_27B else kv.head_size
    uses_rope, interval = keys.rope_scaling_finetuned or name != "granite", family.no_rope_interval or layers + 1

    def has(tensor: str) -> bool:
        return f"model.layers.0.{tensor}" in source.shapes

    return ModelSpec(
        vocabulary_size=source.shapes.get(EMBEDDINGS, (1,))[0],
        hidden_size=hidden,
        mlp_size=mlp_size,
        heads=heads,
        kv=kv,
        activation="gelu_pytorch_tanh" if family.is_gemma else "silu",
        norm_epsilon=keys.attention_layer_norm_rms_epsilon,
        ropes=ropes,
        uses_rope=tuple(uses_rope and (layer + 1) % interval != 0 for layer in range(layers)),
        windows=_windows(keys, family),
        qk_norm=has("self_attn.q_norm.weight"),
        qkv_bias=has("self_attn.q_proj.bias"),
        output_bias=has("self_attn.o_proj.bias"),
        mlp_bias=has("mlp.up_proj.bias"),
        tied_embeddings=f"{HEAD}.weight" not in source.shapes,
        attention_scale=keys.attention_scale or scalar**-0.5,
        embedding_scale=hidden**0.5 if family.is_gemma else keys.embedding_scale or 1,
        residual_scale=keys.residual_scale or 1,
        logit_divisor=keys.logit_scale or 1,
        experts=keys.expert_count,
        experts_per_token=keys.expert_count and keys.expert_used_count,
        has_post_norms=family.is_gemma,
        attention_cap=keys.attn_logit_softcapping or None,
        logit_cap=keys.final_logit_softcapping or None,
        rotates_neighbours=family.rotates_neighbours,
    )


def _windows(keys: _Keys, family: Architecture) -> tuple[int | None, ...]:
    layers, given = keys.block_count, keys.attention_sliding_window_pattern
    pattern = family.window_pattern if given is None or family.window_pattern is None else given
    if not isinstance(pattern, list):
        pattern = [pattern is not None and (layer + 1) % (pattern or layers + 1) != 0 for layer in range(layers)]
    if len(pattern) != layers:
        raise ValueError("its windows are not one for each layer")
    return tuple(keys.attention_sliding_window or None if slides else None for slides in pattern)


def _rope(keys: _Keys, head_size: int, source: TensorSource) -> Rope:
    def divisors(name: str) -> tuple[float, ...]:
        is_there = f"{name}.weight" in source.shapes
        return tuple(source.read(f"{name}.weight").floats()[0].tolist()) if is_there else ()

    if (tensors := {name for name in source.shapes if name.startswith("rope_")}) and tensors not in _ROPE_TENSORS:
        raise Unsupported(f"RoPE with the tensors {', '.join(sorted(tensors))}")
    factor = keys.rope_scaling_factor or 1
    rope = Rope(
        keys.rope_freq_base,
        original_context=keys.rope_scaling_original_context_length or keys.context_length,
        amplitude=keys.rope_scaling_attn_factor,
        rotated_share=(keys.rope_dimension_count or head_size) / head_size,
        divisors=divisors("rope_freqs") or divisors("rope_factors_short"),
        long_divisors=divisors("rope_factors_long"),
    )
    if rope.rotated_share > 1 or not rope.fits(head_size):
        raise ValueError("its RoPE does not fit its heads")
    if keys.rope_scaling_type == "yarn":
        amplitude = rope.amplitude * (1 + 0.1 * math.log(max(factor, 1)))
        return replace(rope, scaling="yarn", factor=factor, fast_turns=32, slow_turns=1, amplitude=amplitude)
    return rope if keys.rope_scaling_type == "none" else replace(rope, scaling="linear", factor=factor)
