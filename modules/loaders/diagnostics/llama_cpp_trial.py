"""Tries llama.cpp on a tiny model: `python -m modules.loaders.diagnostics.llama_cpp_trial cpu`, or `gpu`.

It is a program of its own because a build that does not suit the machine can end the process. The status is 0 if the
build works. If not, the last line of the standard error says why.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from modules.loaders.diagnostics import tiny_model
from modules.loaders.llama_cpp.gpus import find_gpus
from modules.loaders.opening import open_model
from modules.processes import exit_at_once


def main(device: str) -> str | None:
    """Returns a description of the problem, or None if llama.cpp works."""
    if device == "gpu" and not find_gpus():
        return "llama.cpp finds no GPU"
    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = tiny_model.write_gguf(Path(folder, "trial.gguf"))
        expected = tiny_model.sample_logits(open_model(tiny_model.options_for(path, loader="gguf", device="cpu")))
        if not np.isfinite(expected).all():
            return "llama.cpp computes nonsense on the CPU"
        if device == "gpu":
            logits = tiny_model.sample_logits(open_model(tiny_model.options_for(path, loader="gguf", gpu_layers=99)))
            if (share := tiny_model.difference(logits, expected)) > tiny_model.TOLERANCE:
                return f"llama.cpp's results on the GPU differ from the CPU's by {share:.0%}"
    return None


if __name__ == "__main__":
    if problem := main(sys.argv[1]):
        print(problem, file=sys.stderr)
    exit_at_once(bool(problem))
