"""How a model will run. The Model tab's estimate, the log and the build all read this one value."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Literal, NamedTuple

from modules.hardware.gpus import Card
from modules.loaders.llama_cpp.footprint import Footprint
from modules.loaders.llama_cpp.placement import GpuPlacement
from modules.loaders.planning.files import ModelFiles
from modules.loaders.precision import Precision
from modules.models.spec import ModelSpec
from modules.models.tensors import FileSource
from modules.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from modules.loaders.cpu.quick_start import SavedModel

GgufDescription = tuple[ModelSpec, FileSource, Vocabulary, int | None]
FloatType = Literal["float32", "bfloat16", "float16"]

RUNTIME_BYTES = 0.6e9  # Python, the libraries and a step's working memory
TOO_LARGE = "It does not fit in the memory that is free now."


class LoaderName(StrEnum):
    FUSED_STEP = "the fused step"
    LLAMA_CPP = "llama.cpp"
    TRANSFORMERS = "transformers"
    EXLLAMA = "ExLlamaV2"


class MemoryNeeds(NamedTuple):
    """The memory that each part of a model needs, in bytes."""

    weights: float  # the peak while the weights load
    context: float = 0  # the cache of one full context, or 0 if that is unknown
    states: int = 0  # the recurrent states of all slots
    draft_model: int = 0
    image_encoder: int = 0

    @property
    def total(self) -> float:
        """What the model needs to fill one context."""
        return sum(self) + RUNTIME_BYTES


@dataclass(frozen=True, kw_only=True)
class Plan:
    files: ModelFiles
    loader: LoaderName
    precision: Precision
    memory: MemoryNeeds
    context_size: int
    threads: int
    cache_type: str  # as --cache-type has it
    quick_start_key: str  # the options that a saved start must have been made with
    device: str = "cpu"  # torch's name for it; llama.cpp's GPUs are in a `GgufPlan`'s placement
    cards: tuple[Card, ...] = ()  # the CUDA devices that torch will use
    reason: str = ""  # a sentence on why the model does not run in the usual way
    is_fallback: bool = False  # whether that reason deserves a warning
    is_paged: bool = False  # The weights are mapped from a file, and the system drops and reads them as it must.

    @property
    def cache_kind(self) -> str:
        """The kernels' name for the type of the keys and values."""
        return {"auto": self.precision.cache_kind, "f16": "F16", "q8_0": "I8"}[self.cache_type]

    @property
    def form(self) -> str:
        """Describes the precision and the device, as in "int8 on the CPU"."""
        name = "GGUF" if self.files.format == "gguf" else self.precision.name
        return f"{name} on {'the CPU' if self.device == 'cpu' else self.device}"

    @property
    def summary(self) -> str:
        return f"{self.form}, with {self.loader}. {self.reason}".strip()


@dataclass(frozen=True, kw_only=True)
class SavedPlan(Plan):
    """A model that has run on the fused step before, with the same files and options."""

    saved: "SavedModel"


@dataclass(frozen=True, kw_only=True)
class GgufPlan(Plan):
    footprint: Footprint
    slots: int  # the most sequences that llama.cpp keeps
    description: GgufDescription | None  # what the fused step is built from; only the worker reads it
    placement: GpuPlacement | None  # None if all of the model is on the CPU

    @property
    def form(self) -> str:
        return f"GGUF with {self.placement.summary}" if self.placement else super().form


@dataclass(frozen=True, kw_only=True)
class CheckpointPlan(Plan):
    """A folder with a config.json."""

    float_type: FloatType  # the type of the activations, and of the weights that are not quantised
    device_index: int | None  # the only CUDA device that the model may use, or None for all
    is_precision_required: bool  # The user asked for int8, so the build may not fall back to floats.
    trust_remote_code: bool
