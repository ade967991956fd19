"""Runs a GGUF file on the fused step if it can, and otherwise through llama.cpp."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np

from modules.errors import LoadError
from modules.hardware.free_memory import check_memory
from modules.kernels.self_check import kernels_are_right, quant_kernels_are_right
from modules.loaders.contract import Loader, ModelInfo
from modules.loaders.cpu.loader import FusedLoader
from modules.loaders.cpu.model import FusedModel, fits_fused_step
from modules.loaders.cpu.quick_start import packed_weights
from modules.loaders.devices import wants_gpu
from modules.loaders.llama_cpp.loader import GgufLoader
from modules.loaders.options import LoadOptions
from modules.models.gguf.description import describe_gguf
from modules.models.gguf.header import Unsupported
from modules.models.model_files import weight_file_bytes
from modules.models.rope import cos_sin_tables
from modules.models.spec import ModelSpec
from modules.models.tensors import FileSource
from modules.native import cpu
from modules.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def open_gguf(path: Path, options: LoadOptions) -> Loader:
    if options.lora:
        raise LoadError("--lora takes a PEFT adapter for a safetensors model; it cannot be applied to a GGUF file.")
    try:
        described = describe_gguf(path)  # also for llama.cpp, which ends the process on some lies
        if options.loader == "auto" and not wants_gpu(path, options):
            return _on_fused_step(path, options, *described)
    except Unsupported as what:
        if options.loader == "auto":
            logger.info("Using llama.cpp, because Tiller's kernels do not cover %s", what)
    return GgufLoader(path, options)


def _on_fused_step(
    path: Path, options: LoadOptions, spec: ModelSpec, source: FileSource, vocabulary: Vocabulary, trained: int | None
) -> FusedLoader:
    if not fits_fused_step(spec):
        raise Unsupported("layers of these sizes")
    if not (cpu.AVX2 and kernels_are_right() and quant_kernels_are_right(source.kinds.values())):
        raise Unsupported("this processor")
    check_memory(options.model, weight_file_bytes(path), "as it is", "a smaller quantisation or a smaller model")
    sizes = Counter[str]()
    for place in source.places.values():
        sizes[place.kind] += place.size
    method = f"GGUF, mostly {sizes.most_common(1)[0][0]}, on the CPU, the fused step"
    info = ModelInfo(options.model or path.name, method, vocabulary, options.context_size(trained))
    fused = FusedModel(
        spec, packed_weights(source, False, options.thread_count), options.cache_kind(), info.context_size
    )
    return FusedLoader(fused, cos_sin_tables(spec, info.context_size, np), info, options.thread_count)
