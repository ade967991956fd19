"""The fused step's model, built from a spec and a source of tensors."""

import numpy as np

from modules.kernels.matmul import MATRIX, Floats
from modules.kernels.packed_weights import PackedWeights
from modules.kernels.tile_functions import tile_address
from modules.kernels.tiles import ELEMENT_BYTES
from modules.loaders.batch import BLOCK_SIZE, Batch
from modules.loaders.cpu.arguments import Model
from modules.loaders.cpu.lowering import lower
from modules.loaders.cpu.program import Program, as_records
from modules.models.layers.attention import Attention
from modules.models.spec import EMBEDDINGS, LAYER_EMBEDDINGS, ModelSpec

_PADDING = 0  # An image's tokens take the layers' embeddings of this token.


class FusedModel:
    """Owns the memory that `arguments` points to. The constructor raises `MissingTensor` if a weight is missing."""

    def __init__(self, spec: ModelSpec, weights: PackedWeights, cache_kind: str, context_size: int) -> None:
        self.spec, self.weights, self.cache_kind = spec, weights, cache_kind
        windows = [each.window or 0 for each in spec.attentions if isinstance(each, Attention)]
        # A window that is nearly as long as the context would give no block back.
        self.window = max((window for window in windows if window + BLOCK_SIZE < context_size), default=0)
        self.program = program = Program(spec, weights, ELEMENT_BYTES[cache_kind], self.window)
        # The embeddings stay in their file, of which only some rows are ever read.
        stored = program.stored.others
        self._tables = {
            name: weights.source.read(stored[name]) for name in (EMBEDDINGS, LAYER_EMBEDDINGS) if name in stored
        }
        lower(program)
        self.stores = as_records(list(program.stores.values()))
        self.arguments = Model(
            operations=as_records(program.operations),
            matrices=np.frombuffer(bytearray().join(record.tobytes() for record in program.matrices), MATRIX),
            cache_element_bytes=ELEMENT_BYTES[cache_kind],
            cache_tile=tile_address(cache_kind),
        )

    def embed(self, batch: Batch) -> Floats:
        scale = np.float32(self.spec.embedding_scale)
        hidden = self._tables[EMBEDDINGS].floats(batch.tokens) * scale
        for rows, features in batch.image_spans:
            hidden[rows] = features * scale if self.spec.scales_images else features
        return hidden

    def embed_for_layers(self, batch: Batch) -> Floats:
        if LAYER_EMBEDDINGS not in self._tables:
            return np.empty((0, 0, 0), np.float32)
        tokens, size = batch.tokens.copy(), self.spec.layer_embedding_size
        for rows, _ in batch.image_spans:
            tokens[rows] = _PADDING
        return self._tables[LAYER_EMBEDDINGS].floats(tokens).reshape(len(tokens), -1, size)
