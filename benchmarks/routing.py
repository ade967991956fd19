"""How widely a GGUF model's router spreads tokens over its experts, and whether its outputs are of ordinary size.

A batch reads each expert that any of its tokens chose, so a random model can stand in for a trained one in a timing
only if it spreads its tokens as widely.
"""

import argparse
import ctypes
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.workloads import OPENINGS, prose
from modules.loaders.batch import Batch, Feed
from modules.loaders.llama_cpp.context import LlamaContext
from modules.loaders.llama_cpp.file import GgufFile
from modules.loaders.llama_cpp.gpus import ggml_function
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.models.gguf.header import read_metadata

_PROMPT = 512
_WATCHED = re.compile(rb"(ffn_moe_argsort|l_out)-(\d+)")


class Trace(NamedTuple):
    tokens: list[int]
    rankings: NDArray[np.int32]  # [layers with experts, tokens, experts], with the router's first choice first
    largest_activation: float
    logit_spread: float


def trace(file: GgufFile, prompt: Sequence[int], count: int, experts: int, seed: int) -> Trace:
    """Reads the prompt and samples `count` tokens, with llama.cpp's callback watching."""
    api, pointer, size = file.api, ctypes.c_void_p, ctypes.c_size_t
    name_of = ggml_function("ggml_get_name", ctypes.c_char_p, pointer)
    bytes_of = ggml_function("ggml_nbytes", size, pointer)
    copy_out = ggml_function("ggml_backend_tensor_get", None, pointer, pointer, size, size)
    rankings, largest = defaultdict[bytes, list[NDArray[np.int32]]](list), [0.0]

    @api.ggml_backend_sched_eval_callback
    def observe(tensor: int, is_question: bool, _user_data: Any) -> bool:
        found = _WATCHED.fullmatch(name_of(tensor))
        if is_question or not found:
            return bool(found) or not is_question
        values = np.empty(bytes_of(tensor) // 4, np.int32)
        copy_out(tensor, values.ctypes.data, 0, values.nbytes)
        if found[1] == b"l_out":
            largest.append(abs(values.view(np.float32)).max())
        else:
            rankings[found[2]].append(values.reshape(-1, experts))
        return True

    parameters = api.llama_context_default_params()
    parameters.n_ctx, parameters.cb_eval = len(prompt) + count + 1, observe
    parameters.n_batch = parameters.n_ubatch = parameters.n_outputs_max = _PROMPT
    parameters.n_threads = parameters.n_threads_batch = LoadOptions().thread_count
    context, tokens, rng = LlamaContext(file, parameters), list(prompt), np.random.default_rng(seed)
    try:
        logits = context.forward(Batch([Feed(tokens, 0, len(tokens))]))[-1]
        for _ in range(count):
            tokens.append(int(np.argmax(logits + rng.gumbel(size=len(logits)))))
            logits = context.forward(Batch([Feed(tokens[-1:], len(tokens) - 1, 1)]))[-1]
        stacked = np.array([np.concatenate(parts) for parts in rankings.values()])
        return Trace(tokens, stacked, float(np.max(largest)), float(logits.std()))
    finally:
        context.free()


def _distinct(choices: NDArray[np.int32]) -> float:
    """Returns the mean number of different experts in a row."""
    return float(np.mean([len(np.unique(row)) for row in choices]))


def report(path: Path, count: int) -> None:
    metadata = read_metadata(path)
    experts, used = (metadata.get(f"{metadata['general.architecture']}.expert_{n}count", 0) for n in ("", "used_"))
    loader: Any = open_model(LoadOptions(model=str(path), device="cpu", loader="gguf", ctx_size=_PROMPT))
    encode = loader.info.vocabulary.encode_prompt
    reading = trace(loader.file, encode(prose()[: 10 * _PROMPT])[:_PROMPT], 0, experts, 0)
    streams = [trace(loader.file, encode(opening), count, experts, seed) for seed, opening in enumerate(OPENINGS)]
    sampled = [token for stream in streams for token in stream.tokens[-count:]]
    largest = np.max([each.largest_activation for each in (reading, *streams)])
    print(f"{path.name}\n  Largest activation {largest:.1f}, spread of the logits {reading.logit_spread:.1f}")
    print(f"  {len(set(sampled))} different tokens among {len(sampled)} sampled")
    if not experts:
        return
    steps = np.concatenate([stream.rankings[:, -count:, :used] for stream in streams], axis=2)
    chosen = reading.rankings[:, :, :used].reshape(len(steps), -1)
    for title, choices in (("Eight streams", steps.reshape(-1, steps.shape[2])), (f"A prompt of {_PROMPT}", chosen)):
        uniform = experts * (1 - (1 - used / experts) ** (choices.shape[1] / used))
        distinct = _distinct(choices)
        print(f"  {title}: {distinct:.1f} of {experts} experts, {distinct / uniform:.2f} of a uniform choice")
    busiest = np.mean([np.bincount(layer).max() for layer in chosen]) * experts / chosen.shape[1]
    print(f"  In that prompt, a layer's busiest expert gets {busiest:.1f} times the mean", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=16, help="how many each stream samples")
    flags = parser.parse_args()
    for path in flags.files:
        report(path, flags.tokens)


if __name__ == "__main__":
    main()
