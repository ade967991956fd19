"""The KL divergence of Tiller and of llama.cpp from the same GGUF file dequantised to 32-bit floats."""

import argparse
import ctypes
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy import WINDOW
from benchmarks.support.engines import last_logits
from benchmarks.workloads import prose
from modules.loaders.extras import import_extra
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions


def _exact_logprobs(path: Path, windows: list[list[int]]) -> Any:
    """From llama.cpp alone, with a cache of 32-bit floats too."""
    api = import_extra("gguf")
    with tempfile.TemporaryDirectory() as folder:
        floats, parameters = Path(folder, "f32.gguf"), api.llama_model_quantize_default_params()
        parameters.ftype, parameters.allow_requantize = api.LLAMA_FTYPE_ALL_F32, True
        parameters.output_tensor_type = parameters.token_embedding_type = api.GGML_TYPE_F32
        if api.llama_model_quantize(bytes(path), bytes(floats), ctypes.byref(parameters)):
            raise SystemExit(f"{path} could not be dequantised")
        model = api.Llama(str(floats), n_ctx=WINDOW, logits_all=True, type_k=0, type_v=0, verbose=False)
        logits = []
        for tokens in windows:
            model.reset()
            model.eval(tokens)
            logits.append(torch.tensor(model.scores))
        model.close()
    return torch.cat(logits).log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    flags = parser.parse_args()
    options = LoadOptions(model=str(flags.gguf), device="cpu", ctx_size=WINDOW)
    text = open_model(options).info.vocabulary.encode_prompt(prose())
    windows = [text[window * 4 * WINDOW :][:WINDOW] for window in range(flags.windows)]
    exact = _exact_logprobs(flags.gguf, windows)
    for changes in ({"loader": "gguf"}, {}, {"loader": "gguf", "cache_type": "q8_0"}, {"cache_type": "q8_0"}):
        loader = open_model(options.changed(changes))
        rough = torch.cat([torch.tensor(last_logits(loader, tokens, WINDOW)) for tokens in windows]).log_softmax(1)
        divergence = (exact.exp() * (exact - rough)).sum(1).mean()
        print(f"{loader.info.method}, cache {changes.get('cache_type', 'f16')}: KL {divergence:.5f}", flush=True)


if __name__ == "__main__":
    main()
