"""Builds the fused step's model from a spec and a tensor source."""

from collections.abc import Sequence

import numpy as np

from modules import progress
from modules.kernels import matmul
from modules.kernels.matmul import Floats
from modules.kernels.packing import PackedWeights, padded
from modules.kernels.tile_functions import tile_address
from modules.kernels.tiles import ELEMENT_BYTES, QUANT_BLOCK, WIDTH
from modules.loaders.batch import Batch
from modules.loaders.cpu.arguments import Model
from modules.models.spec import EMBEDDINGS, ModelSpec
from modules.models.tensor_names import find_parts

_NO_WINDOW = 2**31


def fits_fused_step(spec: ModelSpec) -> bool:
    whole_blocks = [spec.hidden_size, spec.heads * spec.kv.head_size, spec.kv.heads * spec.kv.head_size]
    whole_blocks.append(spec.kv.head_size * (1 if spec.qk_norm else 2))
    return spec.has_plain_gate and not any(size % QUANT_BLOCK for size in whole_blocks)


class FusedModel:
    """Owns the memory that `arguments` points to. Raises `MissingTensor`."""

    def __init__(self, spec: ModelSpec, weights: PackedWeights, cache_kind: str) -> None:
        source, parts = weights.source, find_parts(spec, weights.source)

        def stacked(tensors: Sequence[str]) -> Floats:
            rows = [source.read(parts[name].name).floats()[0] for name in tensors]
            return np.array(rows or np.empty((0, 0)), np.float32) + np.float32(spec.norm_offset)

        self.spec, self.weights, self.cache_kind = spec, weights, cache_kind
        self._embeddings = source.read(parts[EMBEDDINGS].name)  # stays in its file, of which only some rows are read
        self._matrices, experts_take_floats = [], False
        for done, linear in enumerate(linears := list(spec.linears())):
            progress.report("Packing the weights", done / len(linears))
            bias = parts[f"{linear.name}.bias"].name if linear.has_bias else None
            matrix = weights.matrix(parts[f"{linear.name}.weight"], bias, is_exact=linear.is_router)
            if linear.is_router:  # its padding would be most of its work
                matrix.record["outputs"] = -(-spec.experts // WIDTH) * WIDTH
            experts_take_floats |= ".experts." in linear.name and matrix.record["input_form"][0] == matmul.FLOATS
            self._matrices.append(matrix)
        records = np.frombuffer(bytearray().join(matrix.record.tobytes() for matrix in self._matrices), matmul.MATRIX)
        self.arguments = Model(
            matrices=records,
            norms=stacked(spec.norms()),
            post_norms=stacked(spec.post_norms()),
            head_norms=stacked(spec.qk_norms()),
            windows=np.array([window or _NO_WINDOW for window in spec.windows], np.int64),
            rope_tables=np.array(spec.rope_tables, np.int64),
            heads=spec.heads,
            kv_heads=spec.kv.heads,
            head_size=spec.kv.head_size,
            mlp_size=padded(spec.mlp_size),
            experts=spec.experts,
            normalises_shares=spec.normalises_shares,
            experts_take_floats=bool(experts_take_floats),
            uses_gelu=spec.activation != "silu",
            rotates_neighbours=spec.rotates_neighbours,
            epsilon=float(spec.norm_epsilon),
            attention_scale=float(spec.attention_scale),
            attention_cap=float(spec.attention_cap or 0),
            residual_scale=float(spec.residual_scale),
            input_form=int(records["input_form"].max()),
            cache_element_bytes=ELEMENT_BYTES[cache_kind],
            cache_tile=tile_address(cache_kind),
        )

    def embed(self, batch: Batch) -> Floats:
        scale = np.float32(self.spec.embedding_scale)
        hidden = self._embeddings.floats(batch.tokens) * scale
        for rows, features in batch.pictured:
            hidden[rows] = features if self.spec.has_post_norms else features * scale  # Gemma scales only its tokens
        return hidden
