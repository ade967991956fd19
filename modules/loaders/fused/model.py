"""Builds the fused step's model from a spec and a tensor source."""

from collections.abc import Sequence

import numpy as np
import torch

from modules.errors import LoadError
from modules.loaders.batch import Ints
from modules.loaders.fused.layout import Model
from modules.loaders.fused.matmul import Floats
from modules.loaders.fused.packing import PackedWeights
from modules.loaders.fused.tiles import FLOAT16, FLOAT32, INT8, QUANT_BLOCK
from modules.loaders.spec import EMBEDDINGS, HEAD, ModelSpec
from modules.loaders.tensors import TensorSource

_NO_WINDOW = 2**31


def fits_fused_step(spec: ModelSpec) -> bool:
    return spec.activation == "silu" and spec.hidden_size % QUANT_BLOCK == spec.kv.head_size % QUANT_BLOCK == 0


def stored_names(spec: ModelSpec, source: TensorSource) -> dict[str, str] | None:
    """Under which name the source has each of the model's tensors. None if it lacks one."""
    tied = [EMBEDDINGS, f"{HEAD}.weight"] if spec.tied_embeddings else []
    names = {}
    for name, shape in spec.shapes().items():
        spellings = [name, *(tied if name in tied else [])]
        stored = source.find([*spellings, *(each.removeprefix("model.") for each in spellings)], shape)
        if stored is None:
            return None
        names[name] = stored
    return names


class FusedModel:
    """Owns the memory that `arguments` points to."""

    def __init__(self, spec: ModelSpec, weights: PackedWeights) -> None:
        source, names = weights.source, stored_names(spec, weights.source)
        if names is None:
            raise LoadError("The model's weights do not have the names and shapes that its description gives.")

        def stacked(tensors: Sequence[str]) -> Floats:
            rows = [source.read(names[name]).float().numpy() for name in tensors]
            return np.array(rows or np.empty((0, 0)), np.float32)

        self.spec = spec
        self._embeddings = source.read(names[EMBEDDINGS])  # stays in its file, of which only the rows in use are read
        self._matrices = [
            weights.matrix(names[f"{linear.name}.weight"], names.get(f"{linear.name}.bias"))
            for linear in spec.linears()
        ]
        records = np.concatenate([matrix.record for matrix in self._matrices])
        self.arguments = Model(
            matrices=records,
            norms=stacked(spec.norms()),
            head_norms=stacked(spec.qk_norms()),
            windows=np.array([window or _NO_WINDOW for window in spec.windows], np.int64),
            uses_rope=np.array(spec.uses_rope, np.int64),
            heads=spec.heads,
            kv_heads=spec.kv.heads,
            head_size=spec.kv.head_size,
            epsilon=spec.norm_epsilon,
            attention_scale=spec.attention_scale,
            residual_scale=spec.residual_scale,
            cache_kind=FLOAT16 if records[0]["kind"] == INT8 else FLOAT32,
        )
        unused = source.shapes.keys() - names.values()
        # The families' tests cover all that a spec can say, so only what it leaves out needs a trial.
        self.untested = (*spec.unread, *sorted(name for name in unused if not name.endswith("inv_freq")))

    def embed(self, tokens: Ints) -> Floats:
        rows = self._embeddings.index_select(0, torch.from_numpy(tokens)).float().numpy()
        return rows * np.float32(self.spec.embedding_scale)
