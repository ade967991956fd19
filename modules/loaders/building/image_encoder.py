"""Finds the image encoder for a model that has been opened. The encoder is loaded only at the first image."""

from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from modules.chat.images import Image, Size
from modules.loaders.contract import Loader, PagedLoader
from modules.loaders.llama_cpp.loader import GgufLoader
from modules.loaders.llama_cpp.vision import MtmdVision
from modules.loaders.planning.plan import Plan
from modules.loaders.vision import Features, ImageLayout, Vision
from modules.models.model_files import read_json

_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_CLASSES = MappingProxyType(
    {"idefics3": "Idefics3Vision", "smolvlm": "Idefics3Vision", "gemma3": "Gemma3Vision"}
    | dict.fromkeys(_QWEN, "QwenVision")
)


class _DeferredVision(Vision):
    """Imports torch only at the first image, so that the fused step starts without it."""

    def __init__(self, name: str, folder: Path, device: str, threads: int) -> None:
        self._name, self._arguments = name, (folder, device, threads)

    @cached_property
    def _vision(self) -> Vision:
        from modules.loaders.transformers import vision

        return getattr(vision, self._name)(*self._arguments)

    def layout(self, size: Size) -> ImageLayout:
        return self._vision.layout(size)

    def encode(self, image: Image, index: int) -> Features:
        return self._vision.encode(image, index)


def vision_for(loader: Loader, plan: Plan) -> Vision | None:
    files = plan.files
    if files.format == "gguf":
        return _from_projector(loader, files.path, files.projector, plan.threads) if files.projector else None
    name = _CLASSES.get(str(read_json(files.path / "config.json").get("model_type")))
    can_attend = name != "Gemma3Vision" or isinstance(loader, PagedLoader)  # transformers' own cache is causal.
    if name and loader.hidden_states_shape and can_attend:
        return _DeferredVision(name, files.path, plan.device, plan.threads)
    return None


def _from_projector(loader: Loader, path: Path, projector: Path, threads: int) -> Vision:
    vocabulary = loader.info.vocabulary
    if isinstance(loader, GgufLoader):
        return MtmdVision(projector, loader.file, vocabulary, threads, loader.is_encoder_on_gpu)
    return MtmdVision(projector, path, vocabulary, threads, on_gpu=False)
