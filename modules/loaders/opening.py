"""Chooses the model, if the user did not, and the loader for its files."""

import dataclasses
import os
from pathlib import Path

import psutil

from modules.loaders import files
from modules.loaders.checks import check_model
from modules.loaders.contract import Loader
from modules.loaders.options import LoadOptions
from modules.loaders.recommended import recommended_settings

_MEMORY_FOR_LARGER_DEFAULT = 12e9


def default_model(has_cuda: bool, memory_bytes: int) -> str:
    size = "1.7B" if has_cuda or memory_bytes >= _MEMORY_FOR_LARGER_DEFAULT else "360M"
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def open_model(options: LoadOptions) -> Loader:
    """Runs in the worker."""
    name = options.model
    if name is None:
        import torch

        name = default_model(options.device != "cpu" and torch.cuda.is_available(), psutil.virtual_memory().total)
    path, kind = check_model(options.changed({"model": name}))
    if options.lora:
        options = options.changed({"lora": str(files.locate(options.lora, options.model_dir))})
    given = Path(os.path.abspath(Path(name).expanduser()))
    is_path = os.path.exists(given)
    loader = _open(path, kind, options.changed({"model": given.name if is_path else name}))
    target_name = given.resolve().name if is_path else None
    loader.info = dataclasses.replace(loader.info, recommended=recommended_settings(path), target_name=target_name)
    return loader


def _open(path: Path, kind: str, options: LoadOptions) -> Loader:
    """Each loader is imported only when it is needed."""
    if kind == "gguf":
        from modules.loaders.gguf.loader import GgufLoader

        return GgufLoader(path, options)
    if kind == "exllamav2":
        from modules.loaders.exllama import open_exllama

        return open_exllama(path, options)
    from modules.loaders.hf.opening import open_transformers

    return open_transformers(path, options)
