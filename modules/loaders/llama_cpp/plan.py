"""Which parts of a GGUF model go on which GPU, and how large its cache is there.

The weights come first, with the least cache that a request needs. If they do not all fit, experts move to the CPU
before whole layers do, since a token reads only a few of them. The cache then gets the memory that is left.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modules.errors import LoadError
from modules.hub import locating
from modules.loaders.batch import BLOCK_SIZE, blocks_for
from modules.loaders.llama_cpp.footprint import CacheShape, Footprint, read_footprint
from modules.loaders.llama_cpp.gpus import Gpu
from modules.loaders.options import LoadOptions
from modules.models.model_files import projector_of, weight_file_bytes

MIN_CACHE_TOKENS = 4096
_MAX_CONTEXTS = 4  # in the cache, however much memory is free
_MIN_SLOTS = 3  # for one request with guidance and a trace
_MAX_SLOTS = 255  # llama.cpp's limit, less one
_MARGIN = 512 << 20  # on each GPU, for what the back end and other programs take later
_ENCODER_WORKING_SHARE = 0.3  # of an image encoder's weights
_CACHE_STEPS = 32


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    cache: CacheShape
    gpus: tuple[Gpu, ...] = ()
    layers_by_gpu: tuple[int, ...] = ()  # they are the model's last layers, and the head counts as one
    cpu_expert_layers: int = 0  # the experts of so many of the first layers stay on the CPU
    draft_bytes: int = 0
    encoder_bytes: int = 0
    is_encoder_on_gpu: bool = False

    @property
    def gpu_layers(self) -> int:
        return sum(self.layers_by_gpu)

    @property
    def layer_count(self) -> int:
        return len(self.footprint.layers) + 1

    @property
    def model_gpu_bytes(self) -> list[int]:
        """What llama.cpp allocates for this model on each GPU."""
        start, taken = self.layer_count - self.gpu_layers, []
        for count in self.layers_by_gpu:
            own, start = range(start, start + count), start + count
            taken.append(sum(map(self.layer_bytes, own)) + self.working_bytes(start == self.layer_count) if own else 0)
        return taken

    @property
    def companion_gpu_bytes(self) -> int:
        """The draft model and the image encoder count against the first GPU."""
        return self.draft_bytes + self.encoder_bytes * self.is_encoder_on_gpu

    @property
    def gpu_bytes(self) -> list[int]:
        first, *others = self.model_gpu_bytes
        return [first + self.companion_gpu_bytes, *others]

    @property
    def cpu_bytes(self) -> int:
        footprint, first_on_gpu = self.footprint, self.layer_count - self.gpu_layers
        moved = sum(
            layer.weight_bytes + layer.expert_bytes * (index >= self.cpu_expert_layers)
            for index, layer in enumerate(footprint.layers)
            if index >= first_on_gpu
        )
        moved += footprint.head_bytes * (self.gpu_layers > 0 and footprint.has_own_head)
        cache = sum(footprint.cache_bytes(layer, self.cache) for layer in footprint.layers[:first_on_gpu])
        return footprint.total_bytes - moved + cache + self.encoder_bytes * (not self.is_encoder_on_gpu)

    def layer_bytes(self, index: int) -> int:
        """On a GPU, with its share of the cache."""
        if index == len(self.footprint.layers):
            return self.footprint.head_bytes
        layer = self.footprint.layers[index]
        experts = layer.expert_bytes if index >= self.cpu_expert_layers else 0
        return layer.weight_bytes + experts + self.footprint.cache_bytes(layer, self.cache)

    def working_bytes(self, has_head: bool) -> int:
        """To read a prompt, llama.cpp copies the CPU's weights to the GPU one by one."""
        on_cpu = self.footprint.layers[: max(self.cpu_expert_layers, self.layer_count - self.gpu_layers)]
        borrowed = max((layer.borrowed_bytes for layer in on_cpu), default=0)
        return self.footprint.working_bytes(self.cache, has_head, borrowed)

    @property
    def placement(self) -> str:
        """In words, as in "all 49 layers on the GPU"."""
        if not self.gpu_layers:
            return "no layer on the GPU"
        layers = "all" if self.gpu_layers == self.layer_count else f"{self.gpu_layers} of"
        has_experts = [bool(layer.expert_bytes) for layer in self.footprint.layers]
        experts = sum(has_experts[: self.cpu_expert_layers])
        which = "all experts" if experts == sum(has_experts) else f"the experts of {experts} layer{'s' * (experts > 1)}"
        place = " and ".join(gpu.name for gpu, count in zip(self.gpus, self.layers_by_gpu, strict=True) if count)
        aside = f", with {which} on the CPU" if experts else ""
        return f"{layers} {self.layer_count} layers on {place}{aside}"


def most_slots(options: LoadOptions) -> int:
    """Two for each reply, in case of guidance, and two for remembered prompts."""
    return min(2 * options.parallel + 2, _MAX_SLOTS)


def make_plan(path: Path, options: LoadOptions, gpus: Sequence[Gpu]) -> Plan:
    """`gpus` are all that llama.cpp would use, and there is at least one."""
    if (index := options.device_index) is not None:
        if index >= len(gpus):
            raise LoadError(f"--device {options.device}: llama.cpp finds {len(gpus)} GPUs.")
        gpus = [gpus[index]]
    limit = float("inf") if options.gpu_memory is None else options.gpu_memory * 10**6
    rooms = [min(gpu.free_bytes - _MARGIN, limit) for gpu in gpus]
    footprint = read_footprint(path, options.cache_element_bytes())
    smallest, *larger = _cache_shapes(footprint, options)
    plan = Plan(
        footprint, smallest, tuple(gpus), (0,) * len(gpus), 0, draft_bytes(options), encoder_bytes(path, options)
    )
    wanted = plan.layer_count if options.gpu_layers < 0 else min(options.gpu_layers, plan.layer_count)
    plan = _place_weights(plan, rooms, wanted)
    # The user's number of layers holds even where it seems not to fit, but not against the user's own limit.
    if options.gpu_layers > 0 and plan.gpu_layers < wanted and options.gpu_memory is None:
        first, *others = plan.layers_by_gpu
        return replace(plan, layers_by_gpu=(first + wanted - plan.gpu_layers, *others))
    for change in ({"is_encoder_on_gpu": plan.gpu_layers > 0}, *({"cache": shape} for shape in larger)):
        if (roomier := _fill(replace(plan, **change), rooms, plan.gpu_layers)).gpu_layers == plan.gpu_layers:  # type: ignore[arg-type]
            plan = roomier
    return plan


def _place_weights(plan: Plan, rooms: Sequence[float], wanted: int) -> Plan:
    has_experts = any(layer.expert_bytes for layer in plan.footprint.layers)
    for cpu_expert_layers in range(plan.layer_count if has_experts else 1):
        plan = _fill(replace(plan, cpu_expert_layers=cpu_expert_layers), rooms, wanted)
        if plan.gpu_layers == wanted:
            break
    return plan


def _fill(plan: Plan, rooms: Sequence[float], wanted: int) -> Plan:
    """With as many of the wanted layers as fit. The last GPU takes the last layers, as in llama.cpp."""
    layer_bytes = [plan.layer_bytes(index) for index in reversed(range(plan.layer_count))]
    for most in range(wanted, 0, -1):
        tried, counts = replace(plan, layers_by_gpu=(most,)), list[int]()
        for number, room in reversed(list(enumerate(rooms))):
            placed = start = sum(counts)
            room -= tried.working_bytes(has_head=start == 0) + plan.companion_gpu_bytes * (number == 0)
            while placed < most and (room := room - layer_bytes[placed]) >= 0:
                placed += 1
            counts.insert(0, placed - start)
        if sum(counts) == most and rooms[0] >= plan.companion_gpu_bytes:
            return replace(plan, layers_by_gpu=tuple(counts))
    return replace(plan, layers_by_gpu=(0,) * len(rooms))


def _cache_shapes(footprint: Footprint, options: LoadOptions) -> Iterator[CacheShape]:
    """From the smallest, which holds one context, to the largest that is of use."""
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
    """Of a draft model that is named and is on this machine, with its least cache."""
    if not options.draft_model or options.refuses_draft_model:
        return 0
    if (path := locating.find(options.draft_model, options.model_dir)) is None:
        return 0
    if not path.is_file():
        return weight_file_bytes(path)
    footprint = read_footprint(path, options.cache_element_bytes())
    cache = next(_cache_shapes(footprint, options.changed({"cache_size": None})))
    return Plan(footprint, cache, layers_by_gpu=(len(footprint.layers) + 1,)).model_gpu_bytes[0]


def encoder_bytes(path: Path, options: LoadOptions) -> int:
    projector = projector_of(path, options.mmproj)
    return int((1 + _ENCODER_WORKING_SHARE) * projector.stat().st_size) if projector and projector.is_file() else 0
