"""What all families of models have in common. Each file in `families` holds a subclass."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from modules.models.layers.attention import Attention, Rope
from modules.models.layers.feed_forward import Experts, Mlp
from modules.models.spec import FeedForward, LayerSpec, ModelSpec, Naming, in_layer

LayerTypes = list[Literal["full_attention", "sliding_attention"]] | None


class UsualKeys(BaseModel):
    """The config.json of any family may have these."""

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
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # This is the older name of `rope_parameters`.
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: PositiveInt | None = None


class Family(UsualKeys):
    """One model's hyperparameters, under transformers' names, and the methods that make its layers from them.

    `config_json.py` fills the fields from a config.json, and `gguf/metadata.py` from a GGUF file. A config.json is
    read only for the usual keys and for the fields that a subclass declares. So a subclass repeats each field below
    that its config.json may have, with the default that transformers gives it.
    """

    model_type: ClassVar[str] = ""  # in config.json
    multimodal_types: ClassVar[tuple[str, ...]] = ()  # These checkpoints keep this family's keys in `text_config`.
    rotates_part: ClassVar[bool] = False  # `partial_rotary_factor` takes effect.
    inert_keys: ClassVar[tuple[str, ...]] = ()  # Its makers' configs have these, and transformers ignores them.
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()  # from the spec's names of tensors to its checkpoints'
    architecture: ClassVar[str] = ""  # in GGUF files; empty if they go by another family's name
    gguf_permutes_heads: ClassVar[bool] = False  # The converter reorders queries and keys, so RoPE pairs neighbours.
    gguf_window_pattern: ClassVar[int | None] = None  # Every nth layer has no window. With 0 all have one.
    # Its own keys, and the fields that they fill. A key has no field if the shapes of the tensors say the same.
    gguf_keys: ClassVar[Mapping[str, str | None]] = MappingProxyType({})
    gguf_tensors: ClassVar[Mapping[str, str]] = MappingProxyType({})  # its own tensors, and the spec's names

    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = True
    layer_types: LayerTypes = None
    attention_multiplier: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None
    rope_local_base_freq: PositiveFloat | None = None
    num_local_experts: NonNegativeInt | None = None
    num_experts_per_tok: int = 0
    moe_intermediate_size: PositiveInt | None = None
    shared_expert_intermediate_size: NonNegativeInt = 0

    # The readers of config.json and GGUF files compute these fields.
    is_gguf: bool = False
    qkv_bias: bool | None = None  # A GGUF file's tensors tell this apart from `attention_bias`.
    ropes: tuple[Rope, ...] = ()  # A second one is for the layers with a window.
    # A GGUF file gives these for each layer, with 0 for a layer that has no attention or no feed-forward part.
    kv_heads_by_layer: tuple[NonNegativeInt, ...] = ()
    mlp_sizes_by_layer: tuple[NonNegativeInt, ...] = ()
    gguf_names: frozenset[str] = frozenset()  # the tensors that the file has

    @classmethod
    def config_keys(cls) -> set[str]:
        owners = [each for each in cls.__mro__ if issubclass(each, Family) and each is not Family]
        declared = {name for each in owners for name in each.__annotations__} & cls.model_fields.keys()
        aliases = (field.validation_alias for field in cls.model_fields.values())
        older = {str(name) for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices}
        return declared | older | UsualKeys.model_fields.keys()

    def head_size(self, slides: bool = False) -> int:
        """The size of a head in the layers with a sliding window, or in the others."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def gguf_has(self, index: int, tensor: str) -> bool:
        return in_layer(index, tensor) in self.gguf_names

    def spec(self) -> ModelSpec:
        """Returns the model's spec. Raises a `ValueError` if the hyperparameters are inconsistent."""
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("its kinds of layer are not one for each layer")
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            norm_epsilon=self.rms_norm_eps,
            tied_embeddings=self.tie_word_embeddings,
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_divisor=self.logits_scaling,
            logit_cap=self.final_logit_softcapping,
            naming=Naming(self.renames),
        )

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(index), self.feed_forward(index))

    def has_window(self, index: int) -> bool:
        """Whether this layer has a sliding window. This is used only if the model has no `layer_types`."""
        return True

    def slides(self, index: int) -> bool:
        return self.layer_types[index] == "sliding_attention" if self.layer_types else self.has_window(index)

    def kv_heads(self, index: int) -> int:
        if self.kv_heads_by_layer:
            return self.kv_heads_by_layer[index]
        return self.num_key_value_heads or self.num_attention_heads

    def rope(self, slides: bool) -> Rope | None:
        if not (rope := self.ropes[-1 if slides else 0]).fits(self.head_size(slides)):
            raise ValueError("its RoPE does not fit its heads")
        return rope

    def attention(self, index: int) -> Attention:
        window = self.sliding_window if self.slides(index) and self.use_sliding_window else None
        heads, kv_heads, head_size = self.num_attention_heads, self.kv_heads(index), self.head_size(bool(window))
        if not kv_heads or heads % kv_heads or not head_size:
            raise ValueError("its heads do not fit together")
        return Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=head_size**-0.5 if self.attention_multiplier is None else self.attention_multiplier,
            rope=self.rope(bool(window)),
            window=window,
            qkv_bias=self.attention_bias if self.qkv_bias is None else self.qkv_bias,
            output_bias=self.attention_bias,
            score_cap=self.attn_logit_softcapping,
        )

    def feed_forward(self, index: int) -> FeedForward:
        return self.experts() if self.num_local_experts else self.mlp(self.mlp_size(index))

    def mlp_size(self, index: int) -> int:
        return self.mlp_sizes_by_layer[index] if self.mlp_sizes_by_layer else self.intermediate_size

    def mlp(self, size: int, name: str = "mlp") -> Mlp:
        return Mlp(size, self.hidden_act, self.mlp_bias, name=name)

    def experts(self) -> Experts:
        expert = self.mlp(self.moe_intermediate_size or self.intermediate_size, "mlp.experts")
        size = self.shared_expert_intermediate_size
        shared = self.mlp(size, "mlp.shared_expert") if size else None
        return Experts(expert, self.num_local_experts or 0, self.num_experts_per_tok, shared=shared)
