"""Finds a model's files, and chooses the loader for them."""

import dataclasses
import logging
import os
from pathlib import Path

from modules import progress
from modules.hub import locating
from modules.loaders.checks import check_model
from modules.loaders.contract import Loader
from modules.loaders.default_model import with_default_model
from modules.loaders.devices import wants_gpu
from modules.loaders.options import LoadOptions
from modules.loaders.vision_support import vision_for
from modules.models.recommended import recommended_settings

logger = logging.getLogger(__name__)


def open_model(options: LoadOptions) -> Loader:
    """Runs in the worker. The web process imports this file too, and is spared the kernels."""
    from modules.loaders.cpu import quick_start
    from modules.loaders.cpu.loader import FusedLoader

    options = options if options.model else with_default_model(options)
    name = str(options.model)
    path, given = locating.locate(name, options.model_dir), Path(os.path.abspath(Path(name).expanduser()))
    is_path = os.path.exists(given)
    options = options.changed({"model": given.name if is_path else name})
    progress.report(f"Reading {Path(name).name}")
    loader: Loader | None = None if wants_gpu(path, options) else quick_start.reopen(path, options)
    if loader is None:
        progress.report(f"Preparing {Path(name).name}; the first time can take a minute or two")
        _, kind = check_model(options.changed({"model": str(path)}))
        if options.lora:
            options = options.changed({"lora": str(locating.locate(options.lora, options.model_dir))})
        loader = _open(path, kind, options)
        loader.info = dataclasses.replace(loader.info, recommended=recommended_settings(path))
        if isinstance(loader, FusedLoader):
            quick_start.save(loader, path, options)
        elif kind != "gguf" and options.cache_type != "auto":
            logger.warning("--cache-type has no effect here; it is for the fused step and llama.cpp")
    loader.vision = vision_for(loader, path, options)
    loader.info = dataclasses.replace(loader.info, path=path, adapter=options.lora, sees=loader.vision is not None)
    return loader


def _open(path: Path, kind: str, options: LoadOptions) -> Loader:
    """Each loader is imported only when it is needed."""
    if kind == "gguf":
        from modules.loaders.llama_cpp.opening import open_gguf

        return open_gguf(path, options)
    if kind == "exllamav2":
        from modules.loaders.exllama import open_exllama

        return open_exllama(path, options)
    from modules.loaders.transformers.opening import open_transformers

    return open_transformers(path, options)
