"""Reads the residual stream after each layer, from which dials are made.

llama.cpp shows it only to a callback, which slows every pass of a context and cannot be taken off again. So the text is
read once more, in a small context of its own.
"""

import ctypes
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from modules.errors import GenerationFailed
from modules.loaders.batch import Batch, ControlVector, Feed, States
from modules.loaders.llama_cpp.context import ContextFailed, LlamaContext
from modules.loaders.llama_cpp.file import GgufFile
from modules.loaders.llama_cpp.gpus import ggml_function

_BATCH = 64  # The batch is small, so that the context fits in the margin that the plan leaves on a GPU.
_LAYER_OUTPUT = re.compile(rb"l_out-(\d+)")


def read_hidden_states(
    file: GgufFile, tokens: Sequence[int], control: ControlVector | None, threads: int, states: States
) -> None:
    """Fills `states`, which are [tokens, layers, hidden], for the last of the tokens in all layers but the last."""
    api, pointer, size = file.api, ctypes.c_void_p, ctypes.c_size_t
    name_of = ggml_function("ggml_get_name", ctypes.c_char_p, pointer)
    bytes_of = ggml_function("ggml_nbytes", size, pointer)
    copy_out = ggml_function("ggml_backend_tensor_get", None, pointer, pointer, size, size)
    pieces: list[list[States]] = [[] for _ in range(states.shape[1] - 1)]

    @api.ggml_backend_sched_eval_callback
    def observe(tensor: int, is_question: bool, _user_data: Any) -> bool:
        """llama.cpp asks of each tensor whether it is wanted, and shows those that are once they are computed."""
        found = _LAYER_OUTPUT.fullmatch(name_of(tensor))
        if not found or int(found[1]) >= len(pieces):
            return not is_question
        if not is_question:
            values = np.empty(bytes_of(tensor) // 4, np.float32)
            copy_out(tensor, values.ctypes.data, 0, values.nbytes)
            pieces[int(found[1])].append(values)
        return True

    parameters = api.llama_context_default_params()
    parameters.n_ctx, parameters.offload_kqv, parameters.cb_eval = len(tokens) + _BATCH, False, observe
    parameters.n_batch = parameters.n_ubatch = parameters.n_outputs_max = _BATCH
    parameters.n_threads = parameters.n_threads_batch = threads
    try:
        context = LlamaContext(file, parameters)
    except ContextFailed:
        raise MemoryError from None
    try:
        start = len(tokens) - len(states)
        context.forward(Batch([Feed(tokens[:start], 0, 0, control=control)]))
        for own in pieces:
            own.clear()
        # Logits are asked for because some models leave the other tokens out of their later layers.
        context.forward(Batch([Feed(tokens[start:], start, len(states), control=control)]))
    finally:
        context.free()
    for layer, own in enumerate(pieces):
        if sum(map(len, own)) != len(states) * states.shape[2]:
            raise GenerationFailed("llama.cpp does not show this model's hidden states, so it cannot have dials.")
        states[:, layer] = np.concatenate(own).reshape(len(states), -1)
