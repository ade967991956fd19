"""Gemma 4's embeddings for each layer."""

from modules.kernels.matmul import store_activations
from modules.loaders.cpu import operations as ops
from modules.loaders.cpu import vectors
from modules.loaders.cpu.arguments import Step, Work
from modules.loaders.cpu.dispatch import operation_kernel
from modules.loaders.cpu.mlp import GATE_ACTIVATIONS, activated
from modules.loaders.cpu.operations import Operation
from modules.loaders.cpu.program import Fields, Program
from modules.loaders.cpu.projections import multiply, project
from modules.loaders.cpu.residual import read_residual
from modules.models.layers.feed_forward import LayerEmbedding
from modules.models.spec import LAYER_EMBEDDINGS_NORM
from modules.native import simd
from modules.native.simd import LANES


def prepare_layer_embeddings(program: Program) -> None:
    """Mixes a projection of the main embedding into the embeddings that were looked up. It precedes the first layer."""
    spec, size, embedded = program.spec, program.spec.layer_embedding_size, read_residual(program, 0)
    fields = {"width": size, "weights": program.norm_weights(LAYER_EMBEDDINGS_NORM), "scale": spec.hidden_size**-0.5}
    cut = spec.last_caching_layer  # From this layer on, only the tokens that have logits use their embeddings.
    for layers, tokens in ((range(cut), ops.ALL_TOKENS), (range(cut, len(spec.layers)), ops.FROM_FIRST_LOGITS)):
        if layers:
            matrix = program.pack_rows(spec.layer_embeddings_projection, layers.start * size, len(layers) * size)
            multiply(program, embedded, matrix, ops.TO_PROJECTED, tokens=tokens)
            program.emit(_mix, ops.BY_ROWS, tokens=tokens, layer=layers.start, parts=len(layers), **fields)


def lower_layer_embedding(program: Program, embedding: LayerEmbedding, residual: Fields) -> None:
    gate, output = embedding.linears(program.spec.hidden_size)
    project(program, residual, [gate], ops.TO_PROJECTED)
    gated = program.emit(_gate, ops.BY_ROWS, width=embedding.size, activation=GATE_ACTIVATIONS[embedding.activation])
    project(program, gated, [output], ops.TO_RESULT)


@operation_kernel
def _mix(step: Step, op: Operation, work: Work) -> None:
    embeddings = step.inputs.layer_embeddings
    for token in range(work.start, work.end):
        for part in range(op.parts):
            own, projected = (
                embeddings[token, op.layer + part],
                step.tokens.projected[token, part * op.width :][: op.width],
            )
            vectors.scale(projected, op.scale)
            vectors.rms_norm(projected, op.weights, op.epsilon, projected)
            for start in range(0, op.width, LANES):
                looked_up = simd.load(own, start) * op.width**0.5
                simd.store(own, start, (looked_up + simd.load(projected, start)) * 0.5**0.5)


@operation_kernel
def _gate(step: Step, op: Operation, work: Work) -> None:
    rows = step.tokens
    for token in range(work.start, work.end):
        embedding, out = step.inputs.layer_embeddings[token, op.layer], rows.floats[token, : op.width]
        for start in range(0, op.width, LANES):
            gate = activated(op.activation, simd.load(rows.projected[token], start))
            simd.store(out, start, gate * simd.load(embedding, start))
        store_activations(out, rows.quants[token], op.input_form)
