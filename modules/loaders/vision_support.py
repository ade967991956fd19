"""Finds the image encoder for a model that has been opened. A start pays nothing for it until the first image."""

from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from modules.chat.images import Image, Size
from modules.errors import LoadError
from modules.loaders.contract import Loader, PagedLoader
from modules.loaders.devices import torch_device
from modules.loaders.options import LoadOptions
from modules.loaders.vision import Features, ImageLayout, Vision
from modules.models.gguf.header import read_metadata
from modules.models.model_files import projector_of, read_json

_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_CLASSES = MappingProxyType(
    {"idefics3": "Idefics3Vision", "smolvlm": "Idefics3Vision", "gemma3": "Gemma3Vision"}
    | dict.fromkeys(_QWEN, "QwenVision")
)


class _Deferred(Vision):
    """The fused step starts without torch."""

    def __init__(self, name: str, folder: Path, options: LoadOptions) -> None:
        self._name, self._folder, self._options = name, folder, options

    @cached_property
    def _vision(self) -> Vision:
        from modules.loaders.transformers import vision

        return getattr(vision, self._name)(self._folder, torch_device(self._options), self._options.thread_count)

    def layout(self, size: Size) -> ImageLayout:
        return self._vision.layout(size)

    def encode(self, image: Image, index: int) -> Features:
        return self._vision.encode(image, index)


def vision_for(loader: Loader, path: Path, options: LoadOptions) -> Vision | None:
    if path.is_file():
        return _from_projector(loader, path, options)
    if options.mmproj:
        raise LoadError(f"--mmproj is for GGUF files, and {options.model} is none.")
    name = _CLASSES.get(str(read_json(path / "config.json").get("model_type")))
    can_attend = name != "Gemma3Vision" or isinstance(loader, PagedLoader)  # transformers' own cache is causal
    return _Deferred(name, path, options) if name and loader.state_shape and can_attend else None


def _from_projector(loader: Loader, path: Path, options: LoadOptions) -> Vision | None:
    from modules.loaders.llama_cpp.loader import GgufLoader
    from modules.loaders.llama_cpp.vision import MtmdVision

    if (projector := projector_of(path, options.mmproj)) is None:
        return None
    if options.mmproj:
        read_metadata(projector)  # so that a wrong name is met at once
    vocabulary, threads = loader.info.vocabulary, options.thread_count
    if isinstance(loader, GgufLoader):
        return MtmdVision(projector, loader.file, vocabulary, threads, loader.is_encoder_on_gpu)
    return MtmdVision(projector, path, vocabulary, threads, on_gpu=False)
