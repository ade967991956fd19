"""Plans a GGUF file: on the fused step if that can run it, and otherwise through llama.cpp."""

import importlib.util

from modules.hardware import architecture
from modules.loaders.llama_cpp.footprint import Footprint, read_footprint
from modules.loaders.llama_cpp.placement import GpuPlacement
from modules.loaders.options import LoadOptions
from modules.loaders.planning.devices import wants_gpu
from modules.loaders.planning.files import ModelFiles
from modules.loaders.planning.gpu_placement import draft_bytes, encoder_bytes, most_slots, place_on_gpus
from modules.loaders.planning.plan import GgufPlan, LoaderName, MemoryNeeds
from modules.loaders.planning.probe import Probe
from modules.loaders.precision import AS_STORED
from modules.models.gguf.header import Unsupported


def prefers_llama_cpp(files: ModelFiles, options: LoadOptions) -> bool:
    """The speed of Tiller's kernels has not been measured on ARM, so there they only stand in for llama.cpp."""
    if options.loader == "gguf" or wants_gpu(files.path, options):
        return True
    return architecture.is_arm() and importlib.util.find_spec("llama_cpp") is not None


def plan_gguf(files: ModelFiles, options: LoadOptions, probe: Probe) -> GgufPlan:
    is_fused, description, reason = not prefers_llama_cpp(files, options), None, ""
    try:  # llama.cpp ends the process on some damaged headers, so this also checks the files that it will get.
        description = probe.describe_gguf(files.path, is_fused)
    except Unsupported as what:
        is_fused, reason = False, f"Tiller's kernels do not cover {what}." if is_fused else ""
    footprint = read_footprint(files.path, options.cache_element_bytes())
    placement, why_no_gpu = (None, "") if is_fused else _placement(files, footprint, options, probe)
    context_size, slots = options.context_size(footprint.trained_length), most_slots(options)
    memory = MemoryNeeds(
        weights=footprint.total_bytes,
        context=context_size * sum(footprint.token_bytes(in_windows) for in_windows in (False, True)),
        states=footprint.state_bytes * (slots + 1),
        draft_model=draft_bytes(options),
        image_encoder=encoder_bytes(files.projector),
    )
    return GgufPlan(
        files=files,
        loader=LoaderName.FUSED_STEP if is_fused else LoaderName.LLAMA_CPP,
        precision=AS_STORED,
        memory=memory,
        context_size=context_size,
        threads=options.thread_count,
        cache_type=options.cache_type,
        quick_start_key=options.quick_start_key,
        reason=why_no_gpu or reason,
        is_fallback=bool(why_no_gpu),
        footprint=footprint,
        slots=slots,
        description=description if is_fused else None,
        placement=placement,
    )


def _placement(
    files: ModelFiles, footprint: Footprint, options: LoadOptions, probe: Probe
) -> tuple[GpuPlacement | None, str]:
    """Returns the GPU placement. If there is none and the user would expect one, the string says why."""
    if options.device == "cpu" or options.gpu_layers == 0:
        return None, ""
    if not (gpus := probe.llama_gpus()):
        is_asked_for = options.gpu_layers > 0 or options.device != "auto"
        return (
            None,
            "This llama.cpp finds no GPU, so the model runs on the CPU. `tiller doctor` says why." * is_asked_for,
        )
    if not (placement := place_on_gpus(footprint, files.projector, options, gpus)).gpu_layers:
        return None, "No layer fits in the GPU memory that it may use, so it runs on the CPU."
    return placement, ""
