"""Lowers a spec's layers to the step's operations, and packs the weights that those read."""

from typing import Any

import numpy as np

from modules import progress
from modules.kernels import matmul
from modules.kernels.matmul import Floats
from modules.kernels.packed_weights import PackedWeights
from modules.kernels.packing import PackedMatrix, padded
from modules.kernels.tiles import WIDTH
from modules.loaders.batch import BLOCK_SIZE
from modules.loaders.cpu import operations as ops
from modules.loaders.cpu.attention import head_bytes
from modules.models.spec import FINAL_NORM, HEAD, Attention, FeedForward, GatedDeltaNet, Linear, ModelSpec, in_layer
from modules.models.tensor_names import find_parts

Fields = dict[str, Any]


class Lowering:
    """Builds the operations, and owns the memory that they point to. Raises `MissingTensor` if a weight is missing."""

    def __init__(self, spec: ModelSpec, weights: PackedWeights, element_bytes: int, longest_window: int) -> None:
        """A layer whose window is at most `longest_window` keeps its keys and values in the sliding windows' blocks."""
        self._spec, self._weights, self._parts = spec, weights, find_parts(spec, weights.source)
        self._element_bytes, self._longest_window = element_bytes, longest_window
        self._vectors: list[Floats] = []
        self._operations: list[Fields] = []
        self._matrices: list[PackedMatrix] = []
        self._layer, self._tokens = 0, ops.ALL_TOKENS
        self.block_bytes, self.state_bytes = (
            [0, 0],
            0,
        )  # `block_bytes` has one size for the full layers, and one for the sliding windows.
        self._lower_model()
        self.operations = np.zeros(len(self._operations), ops.OPERATION)
        for record, fields in zip(self.operations, self._operations, strict=True):
            for name, value in fields.items():
                record[name] = value
        records = bytearray().join(matrix.record.tobytes() for matrix in self._matrices)
        self.matrices = np.frombuffer(records, matmul.MATRIX)

    def _lower_model(self) -> None:
        spec = self._spec
        last_part: Fields = {}  # This says how the next norm is to add the result of the part before it.
        for self._layer, layer in enumerate(spec.layers):
            progress.report("Packing the weights", self._layer / len(spec.layers))
            post_weights = [self._norm_weights(self._own(name)) for name in layer.post_norms] or [0, 0]
            self._add_and_norm(self._own(layer.norms[0]), last_part)
            self._lower_mixer(layer.mixer)
            self._add_and_norm(self._own(layer.norms[1]), {"adds": True, "post_weights": post_weights[0]})
            self._lower_feed_forward(layer.feed_forward)
            last_part = {"adds": True, "post_weights": post_weights[1], "experts": layer.feed_forward.experts}
            last_part |= {"ends_layer": True, "layer": self._layer}
        self._tokens = ops.ONLY_LOGITS
        self._add_and_norm(FINAL_NORM, last_part)
        self._project(self._pack([Linear(HEAD, spec.vocabulary_size, spec.hidden_size)], ""), 1, ops.TO_LOGITS)

    def _lower_mixer(self, mixer: Attention | GatedDeltaNet) -> None:
        first = self._pack(linears := mixer.linears(self._spec.hidden_size), self._own(""))
        self._project(first, len(linears) - 1, ops.TO_WIDE)
        is_attention = isinstance(mixer, Attention)
        fields = self._attention_fields(mixer) if isinstance(mixer, Attention) else self._delta_net_fields(mixer)
        self._emit(ops.STORE_KV if is_attention else ops.DELTA_RULE, **fields)
        if self._layer == len(self._spec.layers) - 1:
            self._tokens = ops.FROM_FIRST_LOGITS
        if is_attention:
            self._emit(ops.ATTEND, **fields)
        self._emit(ops.QUANTISE, **fields)
        self._project(first + len(linears) - 1, 1, ops.TO_DELTA)

    def _attention_fields(self, attention: Attention) -> Fields:
        table = int(0 < (attention.window or 0) <= self._longest_window)
        offset, norms = (
            self.block_bytes[table],
            [self._norm_weights(self._own(each)) for each in attention.other_tensors()],
        )
        self.block_bytes[table] += (
            2 * attention.kv_heads * BLOCK_SIZE * head_bytes(attention.head_size, self._element_bytes)
        )
        return dict(zip(("query_norm", "key_norm"), norms, strict=False)) | {
            "heads": attention.heads,
            "key_heads": attention.kv_heads,
            "head_size": attention.head_size,
            "query_stride": attention.head_size * (1 + attention.has_output_gate),
            "rope_table": self._spec.ropes.index(attention.rope) if attention.rope else -1,
            "pairs_neighbours": bool(attention.rope and attention.rope.pairs_neighbours),
            "window": attention.window or ops.NO_WINDOW,
            "block_table": table,
            "cache_offset": offset,
            "scale": attention.scale,
            "score_cap": attention.score_cap or 0,
        }

    def _delta_net_fields(self, net: GatedDeltaNet) -> Fields:
        conv, decays, step_biases, norm = (self._read(self._own(name)) for name in net.other_tensors())
        offset, self.state_bytes = self.state_bytes, self.state_bytes + 4 * net.state_floats
        return {
            "heads": net.value_heads,
            "key_heads": net.key_heads,
            "head_size": net.value_size,
            "key_size": net.key_size,
            "width": net.channels,
            "conv_size": net.conv_size,
            "conv_weights": self._keep(conv.T),
            "decay_weights": self._keep(np.concatenate([decays if net.is_converted else -np.exp(decays), step_biases])),
            "weights": self._keep(norm),
            "tiles_heads": net.is_converted,
            "cache_offset": offset,
            "scale": net.key_size**-0.5,
        }

    def _lower_feed_forward(self, part: FeedForward) -> None:
        first, kind = self._pack(part.linears(self._spec.hidden_size), self._own("")), ops.PROJECT
        if part.experts:
            self._matrices[first].record["outputs"] = (
                -(-part.experts // WIDTH) * WIDTH
            )  # The usual padding would be most of the router's work.
            self._project(first, 1, ops.TO_WIDE)
            first, kind = first + 1, ops.PROJECT_EXPERTS
            takes_floats = any(each.record["input_form"][0] == matmul.FLOATS for each in self._matrices[first:])
            self._emit(ops.CHOOSE_EXPERTS, experts=part.experts, normalises_shares=part.normalises_shares)
            self._emit(ops.GROUP_BY_EXPERT, experts=part.experts)
            self._emit(ops.COPY_TO_EXPERTS, width=self._spec.hidden_size, takes_floats=takes_floats)
        self._project(first, 2, ops.TO_WIDE, kind)
        self._emit(ops.ACTIVATE, width=padded(part.size), experts=part.experts, uses_gelu=part.activation != "silu")
        self._project(first + 2, 1, ops.TO_DELTA, kind)

    def _add_and_norm(self, norm: str, last_part: Fields) -> None:
        self._emit(ops.ADD_AND_NORM, width=self._spec.hidden_size, weights=self._norm_weights(norm), **last_part)

    def _project(self, matrix: int, count: int, target: int, kind: int = ops.PROJECT) -> None:
        self._emit(kind, matrix=matrix, matrix_count=count, target=target)

    def _emit(self, kind: int, **fields: Any) -> None:
        self._operations.append({"kind": kind, "tokens": self._tokens, "layer": self._layer} | fields)

    def _pack(self, linears: list[Linear], prefix: str) -> int:
        """Packs the linear maps, and returns the index of the first one's matrix."""
        for linear in linears:
            bias = self._parts[f"{prefix}{linear.name}.bias"].name if linear.has_bias else None
            weight = self._parts[f"{prefix}{linear.name}.weight"]
            self._matrices.append(self._weights.matrix(weight, bias, is_exact=linear.is_sensitive))
        return len(self._matrices) - len(linears)

    def _own(self, name: str) -> str:
        return in_layer(self._layer, name)

    def _read(self, name: str) -> Floats:
        return self._weights.source.read(self._parts[name].name).floats()

    def _norm_weights(self, name: str) -> int:
        return self._keep(self._read(name) + np.float32(self._spec.norm_offset))

    def _keep(self, values: Floats) -> int:
        """Returns the address of a contiguous copy, which lives as long as this object."""
        self._vectors.append(np.ascontiguousarray(values, np.float32))
        return self._vectors[-1].ctypes.data
