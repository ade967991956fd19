"""The fused step's model, built from a spec and a source of tensors."""

import numpy as np

from modules.kernels.matmul import Floats
from modules.kernels.packed_weights import PackedWeights
from modules.kernels.tile_functions import tile_address
from modules.kernels.tiles import ELEMENT_BYTES
from modules.loaders.batch import BLOCK_SIZE, Batch
from modules.loaders.cpu.arguments import Model
from modules.loaders.cpu.lowering import Lowering
from modules.models.spec import EMBEDDINGS, Attention, GatedDeltaNet, ModelSpec
from modules.models.tensor_names import find_parts
from modules.native.simd import LANES


def fits_fused_step(spec: ModelSpec) -> bool:
    """Whether the fused step can run the model. Its kernels need sizes that are whole vectors, and SiLU or GELU."""
    sizes = [spec.hidden_size, *(size for layer in spec.layers for size in _vector_sizes(layer.mixer))]
    return all(layer.feed_forward.has_usual_activation for layer in spec.layers) and not any(n % LANES for n in sizes)


def _vector_sizes(mixer: Attention | GatedDeltaNet) -> tuple[int, ...]:
    if isinstance(mixer, GatedDeltaNet):
        return mixer.key_size, mixer.value_size
    is_vector = mixer.qk_norm or mixer.has_output_gate  # Otherwise a head may be half a vector.
    return mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size, mixer.head_size * (1 if is_vector else 2)


class FusedModel:
    """Owns the memory that `arguments` points to. The constructor raises `MissingTensor` if a weight is missing."""

    def __init__(self, spec: ModelSpec, weights: PackedWeights, cache_kind: str, context_size: int) -> None:
        self.spec, self.weights, self.cache_kind = spec, weights, cache_kind
        # A window that is nearly as long as the context would give no block back.
        windows = [each.window for each in spec.attentions if each.window and each.window + BLOCK_SIZE < context_size]
        self.window = max(windows, default=0)
        # The embeddings stay in their file, of which only some rows are ever read.
        self._embeddings = weights.source.read(find_parts(spec, weights.source)[EMBEDDINGS].name)
        self.lowering = Lowering(spec, weights, ELEMENT_BYTES[cache_kind], self.window)
        self.arguments = Model(
            operations=self.lowering.operations,
            matrices=self.lowering.matrices,
            epsilon=float(spec.norm_epsilon),
            residual_scale=float(spec.residual_scale),
            input_form=int(self.lowering.matrices["input_form"].max()),
            cache_element_bytes=ELEMENT_BYTES[cache_kind],
            cache_tile=tile_address(cache_kind),
        )

    def embed(self, batch: Batch) -> Floats:
        scale = np.float32(self.spec.embedding_scale)
        hidden = self._embeddings.floats(batch.tokens) * scale
        for rows, features in batch.image_spans:
            hidden[rows] = features * scale if self.spec.scales_images else features
        return hidden
