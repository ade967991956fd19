"""The part of a plan that fits a GGUF model and its cache into the free memory of llama.cpp's GPUs.

The weights come first, with the least cache that a request needs. If they do not all fit, experts move to the CPU
before whole layers do, since a token reads only a few of them. The cache then gets the memory that is left.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from modules.errors import LoadError
from modules.hub import locating
from modules.loaders.batch import BLOCK_SIZE, blocks_for
from modules.loaders.llama_cpp.footprint import CacheShape, Footprint, read_footprint
from modules.loaders.llama_cpp.gpus import Gpu
from modules.loaders.llama_cpp.placement import MIN_CACHE_TOKENS, GpuPlacement
from modules.loaders.options import LoadOptions
from modules.models.model_files import weight_file_bytes

_MAX_CONTEXTS = 4  # The cache holds at most this many contexts, however much memory is free.
_MIN_SLOTS = 3  # for one request with guidance and a trace
_MAX_SLOTS = 255  # llama.cpp's limit, less one
_MARGIN = 512 << 20  # on each GPU, for what the back end and other programs take later
_ENCODER_WORKING_SHARE = 0.3  # An image encoder's working memory is this share of its weights.
_CACHE_STEPS = 32


def most_slots(options: LoadOptions) -> int:
    """Allows two slots for each reply, in case of guidance, and two for remembered prompts."""
    return min(2 * options.parallel + 2, _MAX_SLOTS)


def place_on_gpus(
    footprint: Footprint, projector: Path | None, options: LoadOptions, gpus: Sequence[Gpu]
) -> GpuPlacement:
    """`gpus` are all that llama.cpp would use, and there is at least one."""
    if (index := options.device_index) is not None:
        if index >= len(gpus):
            raise LoadError(f"--device {options.device}: llama.cpp finds {len(gpus)} GPUs.")
        gpus = [gpus[index]]
    limit = float("inf") if options.gpu_memory is None else options.gpu_memory * 10**6
    rooms = [min(gpu.free_bytes - _MARGIN, limit) for gpu in gpus]
    smallest, *larger = _cache_shapes(footprint, options)
    placement = GpuPlacement(
        footprint,
        smallest,
        tuple(gpus),
        (0,) * len(gpus),
        draft_bytes=draft_bytes(options),
        encoder_bytes=encoder_bytes(projector),
        can_shrink=options.gpu_layers < 0 or any(layer.expert_bytes for layer in footprint.layers),
    )
    wanted = placement.layer_count if options.gpu_layers < 0 else min(options.gpu_layers, placement.layer_count)
    placement = _place_weights(placement, rooms, wanted)
    # --gpu-layers is obeyed even if the layers seem not to fit, unless --gpu-memory is set too.
    if options.gpu_layers > 0 and placement.gpu_layers < wanted and options.gpu_memory is None:
        first, *others = placement.layers_by_gpu
        return replace(placement, layers_by_gpu=(first + wanted - placement.gpu_layers, *others))
    for change in ({"is_encoder_on_gpu": placement.gpu_layers > 0}, *({"cache": shape} for shape in larger)):
        roomier = _fill(replace(placement, **change), rooms, placement.gpu_layers)  # type: ignore[arg-type]
        if roomier.gpu_layers == placement.gpu_layers:
            placement = roomier
    return placement


def _place_weights(placement: GpuPlacement, rooms: Sequence[float], wanted: int) -> GpuPlacement:
    has_experts = any(layer.expert_bytes for layer in placement.footprint.layers)
    for cpu_expert_layers in range(placement.layer_count if has_experts else 1):
        placement = _fill(replace(placement, cpu_expert_layers=cpu_expert_layers), rooms, wanted)
        if placement.gpu_layers == wanted:
            break
    return placement


def _fill(placement: GpuPlacement, rooms: Sequence[float], wanted: int) -> GpuPlacement:
    """Places as many of the wanted layers as fit. The last GPU takes the last layers, as in llama.cpp."""
    layer_bytes = [placement.layer_bytes(index) for index in reversed(range(placement.layer_count))]
    for most in range(wanted, 0, -1):
        tried, counts = replace(placement, layers_by_gpu=(most,)), list[int]()
        for number, room in reversed(list(enumerate(rooms))):
            placed = start = sum(counts)
            room -= tried.working_bytes(has_head=start == 0) + placement.companion_gpu_bytes * (number == 0)
            while placed < most and (room := room - layer_bytes[placed]) >= 0:
                placed += 1
            counts.insert(0, placed - start)
        if sum(counts) == most and rooms[0] >= placement.companion_gpu_bytes:
            return replace(placement, layers_by_gpu=tuple(counts))
    return replace(placement, layers_by_gpu=(0,) * len(rooms))


def _cache_shapes(footprint: Footprint, options: LoadOptions) -> Iterator[CacheShape]:
    """Yields cache shapes from the smallest, which holds one context, to the largest that is of use."""
    context = blocks_for(options.context_size(footprint.trained_length)) * BLOCK_SIZE
    slot_bytes = footprint.state_bytes + footprint.window * footprint.token_bytes(in_windows=True)
    slots = most_slots(options)
    least_slots = _MIN_SLOTS if slot_bytes else slots
    tokens = max(min(options.parallel + 1, _MAX_CONTEXTS) * context, MIN_CACHE_TOKENS)
    if options.cache_size is not None:
        for_tokens = (options.cache_size << 20) - slots * slot_bytes
        context = tokens = max(for_tokens // max(footprint.token_bytes(in_windows=False), 1), context)
    for step in range(_CACHE_STEPS + 1):
        own_tokens = context + (tokens - context) * step // _CACHE_STEPS
        own_slots = least_slots + (slots - least_slots) * step // _CACHE_STEPS
        yield CacheShape(own_tokens // BLOCK_SIZE * BLOCK_SIZE, own_slots)


def draft_bytes(options: LoadOptions) -> int:
    """Returns the memory that a named draft model needs, or 0 if it is not on this machine."""
    if not options.draft_model or options.refuses_draft_model:
        return 0
    if (path := locating.find(options.draft_model, options.model_dir)) is None:
        return 0
    if not path.is_file():
        return weight_file_bytes(path)
    footprint = read_footprint(path, options.cache_element_bytes())
    cache = next(_cache_shapes(footprint, options.changed({"cache_size": None})))
    return GpuPlacement(footprint, cache, layers_by_gpu=(len(footprint.layers) + 1,)).model_gpu_bytes[0]


def encoder_bytes(projector: Path | None) -> int:
    return int((1 + _ENCODER_WORKING_SHARE) * projector.stat().st_size) if projector and projector.is_file() else 0
