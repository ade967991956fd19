"""The second step of opening a model: chooses its loader, its device and its precision, and reads no weights."""

from pathlib import Path

from modules import progress
from modules.hardware.free_memory import free_bytes
from modules.loaders.options import LoadOptions
from modules.loaders.planning.checkpoint import plan_checkpoint
from modules.loaders.planning.devices import wants_gpu
from modules.loaders.planning.files import ModelFiles, check_files
from modules.loaders.planning.gguf import plan_gguf, prefers_llama_cpp
from modules.loaders.planning.plan import LoaderName, MemoryNeeds, Plan, SavedPlan
from modules.loaders.planning.probe import Probe
from modules.loaders.precision import AS_STORED, EXACT, INT8


def make_plan(files: ModelFiles, options: LoadOptions, probe: Probe) -> Plan:
    progress.report(f"Reading {Path(files.name).name}")
    if plan := _plan_saved(files, options, probe):
        return plan
    progress.report(f"Preparing {Path(files.name).name}; the first time can take a minute or two")
    check_files(files)
    return (plan_gguf if files.format == "gguf" else plan_checkpoint)(files, options, probe)


def _plan_saved(files: ModelFiles, options: LoadOptions, probe: Probe) -> SavedPlan | None:
    """An earlier start has made all the checks, so this reads no headers."""
    is_gguf = files.format == "gguf"
    if files.adapter or (prefers_llama_cpp(files, options) if is_gguf else wants_gpu(files.path, options)):
        return None
    if (saved := probe.saved_model(files.path, options.quick_start_key)) is None:
        return None
    if is_gguf and saved.needed_bytes > free_bytes():  # The full plan decides whether to page the weights.
        return None
    return SavedPlan(
        files=files,
        loader=LoaderName.FUSED_STEP,
        precision=AS_STORED if is_gguf else INT8 if saved.int8 else EXACT,
        memory=MemoryNeeds(saved.packed_bytes),
        context_size=options.context_size(saved.info.context_size),
        threads=options.thread_count,
        cache_type=options.cache_type,
        quick_start_key=options.quick_start_key,
        saved=saved,
    )
